"""The SPEC of the simulated device with chosen faults."""

import tempfile

import workbench as wb


def device(folder, *plants):
    lines = ["import sys", f"sys.path.insert(0, {str(wb.sample_data('simulated_device'))!r})", "import planted"]
    with tempfile.NamedTemporaryFile("w", suffix=".py", prefix="vendor_", dir=folder, delete=False) as file:
        file.write("\n".join([*lines, *(f"planted.plant(**{plant!r})" for plant in plants)]))
    return f"planted:0,plugin={file.name}"
