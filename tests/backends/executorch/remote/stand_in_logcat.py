"""A stand-in for logcat. Each line of $PHONE/logcat is a time, a buffer, and an entry in the format "brief".

Like the real ring buffer it keeps only the newest entries: as many as $PHONE/ring says, if that file is there.
"""

import argparse
import os
import re
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("-d", action="store_true", required=True)
parser.add_argument("-v", choices=["brief"])
parser.add_argument("-T", type=float, default=0)
parser.add_argument("-b")
parser.add_argument("--pid")
asked = parser.parse_args()

phone = Path(os.environ["PHONE"])
ring = int((phone / "ring").read_text()) if (phone / "ring").exists() else 0
print(f"--------- beginning of {asked.b or 'main'}")
for line in (phone / "logcat").read_text().splitlines()[-ring:]:
    time, buffer, entry = line.split(" ", 2)
    pid = re.search(r"\( *(\d+)\)", entry)[1]
    if float(time) >= asked.T and asked.b in (None, buffer) and asked.pid in (None, pid):
        print(entry)
