import pytest

from workbench.backends.spec import parse_spec, split_spec
from workbench.results.errors import InputError


@pytest.mark.parametrize("folder", ["lr=0.1,bs=4", "it's,a=1", 'say "x",b=2', "a,b"])
def test_a_path_with_a_comma_survives_in_the_text_of_its_spec(tmp_path, folder):
    (tmp_path / folder).mkdir()
    (path := tmp_path / folder / "m.onnx").touch()
    spec = parse_spec("onnxruntime", {"file": path, "threads": 1, "env": {"A": "x=1,y=2", "B": '"z"', "C": " "}})

    assert parse_spec(str(spec)) == spec


def test_quotes_keep_a_value_whole_and_the_error_says_so(tmp_path):
    parts = split_spec("""cpu,env.A='a,b=c', env.B=it's,env.C=so'""")
    assert parts == ["cpu", "env.A='a,b=c'", "env.B=it's", "env.C=so'"]
    with pytest.raises(InputError, match="quote it within the SPEC"):
        parse_spec(f"onnxruntime,file={tmp_path}/lr=0.1,bs=4/m.onnx")
