"""The real Hugging Face client, against a small Hub on the loopback interface."""

import hashlib
import http.server
import threading

import diffusers
import huggingface_hub
import onnx
import pytest
import torch
import transformers
from huggingface_hub import constants

from tests.formats.planted import write_onnx
from workbench.cases.catalogue.stand_in import StandIn
from workbench.cases.huggingface.vision import SMOLVLM
from workbench.cases.load import load_case
from workbench.results.errors import InputError, UnavailableError

OLD, NEW = "a" * 40, "b" * 40
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves root/OWNER/MODEL/COMMIT/FILE. Like a mirror, it answers a bare 404 for anything else."""

    def do_HEAD(self):
        self.server.requests += 1
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = self.server.branches.get(revision, revision)
        path = self.server.root / repository / commit / name
        content = path.read_bytes() if path.is_file() else b""
        self.send_response(200 if path.is_file() else 404)
        self.send_header("Content-Length", str(len(content)))
        if path.is_file():
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.branches, server.requests = tmp_path / "hub", {"main": OLD}, 0
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    unplug(server)


def unplug(hub):
    hub.shutdown()
    hub.server_close()


def download_everything(hub, repository):
    """As `hf download` does, which leaves no record of the files that a model does not have."""
    folder = hub.root / repository / OLD
    for path in folder.rglob("*.*"):
        huggingface_hub.hf_hub_download(repository, path.relative_to(folder).as_posix())


def language_model(folder, **options):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY, vocab_size=50)).eval()
    model.save_pretrained(folder, **options)
    return model


def autoencoder(folder, **options):
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval()
    vae.save_pretrained(folder, **options)
    return vae


@pytest.mark.parametrize("offline", ["by setting", "unplugged"])
@torch.no_grad()
def test_a_cached_sharded_model_and_pipeline_load_offline(hub, monkeypatch, run, offline):
    model = language_model(hub.root / "me/sharded" / OLD, max_shard_size="4KB")
    vae = autoencoder(hub.root / "me/pipe" / OLD / "vae")
    download_everything(hub, "me/sharded")
    download_everything(hub, "me/pipe")
    if offline == "unplugged":
        unplug(hub)
    else:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    sharded, pipe = load_case("me/sharded"), load_case("me/pipe", {"size": 8})

    assert torch.equal(run(sharded), model(*sharded.inputs[0]).logits)
    assert "No tokenizer.json was found" in sharded.notes[1]
    assert torch.equal(pipe.model["decoder"].decoder.conv_out.weight, vae.decoder.conv_out.weight)


def test_a_second_load_asks_nothing_of_the_hub(hub):
    autoencoder(hub.root / "me/pipe" / OLD / "vae")
    load_case("me/pipe", {"size": 8})
    first = hub.requests

    load_case("me/pipe", {"size": 8})

    assert hub.requests == first > 0


@torch.no_grad()
def test_all_files_come_from_one_commit_which_can_be_named_and_is_reported(hub, run):
    models = {commit: language_model(hub.root / "me/model" / commit) for commit in (OLD, NEW)}
    huggingface_hub.hf_hub_download("me/model", "config.json")
    hub.branches.update(main=NEW, v2=NEW)

    for source, commit in [("me/model", OLD), ("me/model@v2", NEW), (f"me/model@{OLD}", OLD)]:
        case = load_case(source)
        assert torch.equal(run(case), models[commit](*case.inputs[0]).logits)
        assert case.notes[0] == f"The weights are those of me/model at commit {commit}."


@pytest.mark.parametrize("shard_size", ["1GB", "4KB"])
@torch.no_grad()
def test_a_model_with_only_the_fp16_variant_is_loaded(tmp_path, run, shard_size):
    model = language_model(tmp_path / "llama", variant="fp16", max_shard_size=shard_size)
    vae = autoencoder(tmp_path / "vae", variant="fp16", max_shard_size=shard_size)

    case, staged = load_case(str(tmp_path / "llama")), load_case(str(tmp_path / "vae"), {"size": 8})

    assert torch.equal(run(case), model(*case.inputs[0]).logits)
    assert torch.equal(staged.model["decoder"].decoder.conv_out.weight, vae.decoder.conv_out.weight)


@pytest.mark.parametrize("method", ["torchao", "fp8", "mxfp4"])
def test_a_quantized_checkpoint_is_refused_before_its_weights_are_looked_for(tmp_path, method):
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], quantization_config={"quant_method": method})
    config.save_pretrained(tmp_path)

    with pytest.raises(InputError, match=r"is a quantized checkpoint.*FILE\.py:FUNC"):
        load_case(str(tmp_path))


@pytest.mark.parametrize("failure", ["no such model", "no weights", "unplugged"])
def test_a_default_checkpoint_that_cannot_be_had_gives_way_and_a_named_one_does_not(hub, failure):
    if failure == "no weights":
        transformers.Idefics3Config().save_pretrained(hub.root / SMOLVLM / OLD)
    elif failure == "unplugged":
        unplug(hub)

    case = load_case("smolvlm-vision")

    assert isinstance(case, StandIn)
    assert case.warning.startswith(f"The weights are RANDOM, because {SMOLVLM} could not be downloaded.")
    with pytest.raises((InputError, UnavailableError), match="set checkpoint=random"):
        load_case("smolvlm-vision", {"checkpoint": "HuggingFaceTB/SmolVLM-256M-Instruct"})


def test_the_small_preset_does_not_replace_a_checkpoint_that_was_named():
    with pytest.raises(InputError, match="cannot take a checkpoint"):
        load_case("sd-vae", {"preset": "small", "checkpoint": "stabilityai/sd-vae-ft-mse"})


def test_a_file_in_a_repository_is_a_case_and_brings_its_weights(hub, tmp_path, monkeypatch):
    (folder := hub.root / "me/net" / OLD / "onnx").mkdir(parents=True)
    model = onnx.load(write_onnx(tmp_path))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="m.onnx_data", size_threshold=0)

    case = load_case("me/net/onnx/m.onnx")
    assert list(case.file.data) == ["m.onnx_data"]
    assert case.notes[0] == f"The file is onnx/m.onnx of me/net at commit {OLD}."
    assert load_case(f"https://huggingface.co/me/net/blob/{OLD}/onnx/m.onnx").path == case.path
    with pytest.raises(InputError, match="here or on the Hugging Face Hub"):
        load_case("me/net/onnx/other.onnx")

    monkeypatch.chdir(hub.root)
    requests = hub.requests
    with pytest.raises(InputError, match="There is no file"):
        load_case("me/net/mistyped.onnx")
    assert hub.requests == requests
