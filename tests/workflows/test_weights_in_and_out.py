"""Exports, and what --init_from takes."""

import argparse
import json
import os
import stat
import sys
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
import transformers

from litrig import workflows
from litrig.core import UserError
from litrig.core.protocols.trained import TransformersModel
from litrig.core.tokenizer import Tokenizer
from litrig.datamodules import TokenFiles
from litrig.lit_models import GPT, BaseModule
from litrig.workflows.weights import foreign_weights
from tests.inputs import synthetic_text
from tests.projects import gpt_args, last_checkpoint

TEXT = "the king sleeps"
GPT2_FORM = ("--model.form=gpt2", "--model.ngram_order=1")


@pytest.mark.parametrize("extra", [[], ["--model.bias=false", "--model.gelu=exact", "--data.tokenizer=bpe"]])
def test_a_gpt2_form_export_opens_in_transformers(litrig, extra):
    Path("play.txt").write_text(synthetic_text(8000))
    litrig(*gpt_args("play.txt", "run", *GPT2_FORM, *extra))
    litrig("export", "run", "--out=export")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained("export", output_loading_info=True)
    tokenizer, ours = transformers.AutoTokenizer.from_pretrained("export"), workflows.load("run")
    ids = tokenizer(TEXT, return_tensors="pt")["input_ids"]
    assert not any(report.values())
    assert ids[0].tolist() == ours.tokenizer.encode(TEXT).tolist() and tokenizer.decode(ids[0]) == TEXT
    torch.testing.assert_close(theirs(ids).logits, ours(ids))
    assert workflows.generate("export", TEXT, seed=0) == workflows.generate("run", TEXT, seed=0)


@pytest.mark.parametrize("extra", [[], ["--model.vocab_multiple=64", "--model.inner=24"]])
def test_a_modern_export_opens_in_transformers(litrig, tokens, extra):
    litrig(*gpt_args(tokens, "run", "--model.form=modern", "--model.ngram_order=1", "--model.layers=2", *extra))
    assert "also opens in transformers" in litrig("export", "run", "--out=export")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained("export", output_loading_info=True)
    ids, ours = transformers.AutoTokenizer.from_pretrained("export")(TEXT, return_tensors="pt"), workflows.load("run")
    assert not any(report.values())
    assert all(block.attention.out.weight.any() for block in ours.net.blocks)  # they begin at zero
    torch.testing.assert_close(theirs(ids["input_ids"]).logits, ours(ids["input_ids"]), atol=1e-5, rtol=0)
    torch.testing.assert_close(workflows.load("export").state_dict(), ours.state_dict(), rtol=0, atol=0)
    drawn = theirs.generate(ids["input_ids"][:, :1], max_new_tokens=9, do_sample=True, num_return_sequences=20)
    assert drawn.max() < ours.tokenizer.vocab_size


def test_an_export_says_what_keeps_it_out_of_transformers(litrig, tokens):
    litrig(*gpt_args(tokens, "run", "--model.form=modern", "--model.ngram_order=2", "--model.bias=true", steps=1))
    reason = "It does not open in transformers. No architecture there has the modern form with ngram_order or bias."
    assert reason in litrig("export", "run", "--out=export")
    assert reason in Path("export/README.md").read_text()
    assert "has no adapter" in litrig("export", "run", "--out=other", "--adapter", status=2)
    assert "has no chat template" in litrig("generate", "run", "--chat=a", status=2)


def test_bf16_damage_and_overwriting(litrig, tokens):
    litrig(*gpt_args(tokens, "run"))
    full, half = workflows.export("run", "full"), workflows.export("run", "half", bf16=True)
    assert (half / "model.safetensors").stat().st_size < 0.52 * (full / "model.safetensors").stat().st_size
    rounded = {name: weight.bfloat16().float() for name, weight in workflows.load("run").state_dict().items()}
    torch.testing.assert_close(workflows.load(half).state_dict(), rounded, rtol=0, atol=0)
    assert "already exists" in litrig("export", "run", "--out=full", status=2)
    (half / "model.safetensors").write_bytes(b"cut")
    assert "missing or damaged" in litrig("generate", "half", status=2)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_every_exported_file_follows_the_umask(litrig, tokens, umask, mode):
    litrig(*gpt_args(tokens, "run", steps=1))
    before = os.umask(umask)
    try:
        folder = workflows.export("run", "export")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {mode}


class AddsToItsExport:
    inference_verb = "classify"
    usage_example = "model = load(FOLDER, Mine)\nmodel.classify(x)"

    @classmethod
    def export_files(cls, settings):
        return {"labels.txt": ",".join(settings["labels"]), "logo.bin": b"\xff"}


class Plain(AddsToItsExport, lightning.LightningModule):
    def __init__(self, labels):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(3, len(labels))

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class OnBaseModule(AddsToItsExport, BaseModule):
    def __init__(self, labels, **kwargs):
        super().__init__(**kwargs)
        self.net = torch.nn.Linear(3, len(labels))

    def training_values(self, batch, logged):
        return {"loss": self.net(batch).square().mean()}


class Converted(Plain):
    @classmethod
    def to_transformers(cls, state_dict, settings, tokenizer):
        return TransformersModel({f"theirs.{name}": w for name, w in state_dict.items()}, {"model_type": "mine"})

    @classmethod
    def from_transformers(cls, weights, settings):
        return {name.removeprefix("theirs."): w for name, w in weights.items()}


class OwnGPT(GPT):
    pass


def trained(model_class):
    model = model_class(["cat", "dog"])
    workflows.trainer("run", max_steps=2, accelerator="cpu").fit(model, torch.utils.data.DataLoader(torch.rand(4, 3)))
    return model


def file_names(folder):
    return {path.name for path in Path(folder).iterdir()}


@pytest.mark.parametrize("model_class", [Plain, OnBaseModule, Converted])
def test_a_class_from_outside_adds_to_its_export_and_loads_from_it(model_class):
    model = trained(model_class)
    folder = workflows.export("run", "export")
    assert (folder / "labels.txt").read_text() == "cat,dog" and (folder / "logo.bin").read_bytes() == b"\xff"
    assert "\n    model = load(FOLDER, Mine)\n    model.classify(x)\n" in (folder / "README.md").read_text()
    assert (b"theirs.net.weight" in (folder / "model.safetensors").read_bytes()) == (model_class is Converted)
    loaded = workflows.load(folder)
    assert type(loaded) is model_class
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(UserError, match=r"does not generate text\. Use: litrig classify"):
        workflows.generate(folder)


@pytest.mark.parametrize("named", ["unimported.Mine", "litrig.lit_models.absent.Mine"])
def test_export_imports_no_class_that_a_checkpoint_names(litrig, monkeypatch, tmp_path, named):
    model = trained(Converted)
    Path("unimported.py").write_text("class Mine: ...")
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint = last_checkpoint("run")
    checkpoint["litrig"]["model_class"] = named
    torch.save(checkpoint, "named.ckpt")
    assert f"{named} has not been imported" in litrig("export", "named.ckpt", "--out=plain")
    assert "unimported" not in sys.modules
    assert file_names("plain") == {"README.md", "config.json", "model.safetensors"}
    assert "litrig.workflows.load(FOLDER, model_class)" in Path("plain/README.md").read_text()
    torch.testing.assert_close(workflows.load("plain", Converted).state_dict(), model.state_dict(), rtol=0, atol=0)
    assert "labels.txt" in file_names(workflows.export("named.ckpt", "full", model_class=Converted))


def test_a_converted_export_needs_its_class(monkeypatch):
    model = trained(Converted)
    workflows.export("run", "export")
    monkeypatch.setattr(Converted, "__module__", "elsewhere")
    monkeypatch.delattr(sys.modules[__name__], "Converted")
    with pytest.raises(UserError, match="Converted can convert them back"):
        workflows.load("export")
    torch.testing.assert_close(workflows.load("export", type(model)).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["config.json", "README.md", "../beside.txt", "folder/inside.txt", ".."])
def test_an_added_file_replaces_none_and_stays_in_the_folder(monkeypatch, name):
    trained(Plain)
    monkeypatch.setattr(Plain, "export_files", lambda settings: {name: "text"})
    with pytest.raises(UserError, match="cannot add"):
        workflows.export("run", "export")
    assert file_names(".") == {"run"}


def test_a_subclass_of_gpt_claims_neither_its_layout_nor_its_command(tokens):
    data = TokenFiles(tokens, context=8)
    workflows.trainer("run", max_steps=1).fit(OwnGPT("gpt2", 1, 1, 8, **data.model_settings), data)
    card = (workflows.export("run", "export") / "README.md").read_text()
    assert "transformers" not in card and "litrig generate" not in card
    assert workflows.generate("export", "the", seed=0) == workflows.generate("run", "the", seed=0)


def test_generate_refuses_another_models_option(litrig, tokens):
    litrig(*gpt_args(tokens, "run", steps=1))
    assert "--cycles is no option of a GPT" in litrig("generate", "run", "--cycles=2", status=2)


def test_the_card_has_only_what_was_measured_on_these_weights(litrig, tokens):
    def measured(name):
        return json.loads((workflows.export("run", name) / "config.json").read_text())["litrig"]["metrics"].keys()

    litrig(*gpt_args(tokens, "run", steps=5))
    workflows.validate("run")
    workflows.test("run", trainer={"limit_test_batches": 1})
    assert measured("first") == {"validate"}
    workflows.validate("run", data={"context": 8})
    assert measured("other-windows") == {"fit"}
    workflows.validate("run")
    litrig(*gpt_args(tokens, "run", steps=10))
    assert measured("second") == {"fit"}


def test_to_the_hub_and_back(litrig, tokens, hub, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda _, subfolder: tmp_path / "cache" / subfolder)
    litrig(*gpt_args(tokens, "run", "--hub.repo_id=me/backups"))
    litrig("export", "run", "--out=export", "--push=me/model")
    assert hub.repos["me/model"].private
    assert hub.repos["me/model"].read("README.md") == Path("export/README.md").read_bytes()
    for number, address in enumerate(("hf://me/model", "hf://me/backups/run")):
        litrig(*gpt_args(tokens, f"tuned{number}", f"--init_from={address}", "--model.lr=1e-20", steps=1))
        torch.testing.assert_close(last_checkpoint(f"tuned{number}")["state_dict"], workflows.load("run").state_dict())
    assert "has no run named other" in litrig("generate", "hf://me/backups/other", status=2)
    assert 'base_model: "me/model"' in (workflows.export("tuned0", "tuned-export") / "README.md").read_text()
    litrig("fit", "--config=trntr-demo", f"--data.path={tokens}", "--trainer.max_steps=1")
    assert "me/model holds a GPT" in litrig("export", "runs/trntr-demo", "--out=other", "--push=me/model", status=2)
    hub.repos["me/backups"].write({"config.json": b"{}"})
    assert "no export of litrig's" in litrig("export", "run", "--out=again", "--push=me/backups", status=2)
    assert not Path("again").exists()


@pytest.fixture
def gpt2():
    Path("play.txt").write_text(synthetic_text(8000))
    tokenizer = Tokenizer.train_bpe([synthetic_text(8000)], 280)
    shape = {"n_layer": 2, "n_head": 3, "n_embd": 12, "n_positions": 24, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=288, initializer_range=0.3, **shape)).eval()
    model.save_pretrained("gpt2-folder")
    Path("gpt2-folder/tokenizer.json").write_text(tokenizer.definition)
    return model


def as_nanogpt(model, prefix="_orig_mod."):
    state = model.state_dict()
    return {prefix + name: w.T if ".c_" in name and name.endswith("weight") else w for name, w in state.items()}


def finetune(source, *extra):
    args = ["--model.lr=1e-20", "--trainer.max_steps=1", "--data.path=play.txt", "--run_dir=run", *extra]
    return ["fit", "--config=gpt-finetune", f"--init_from={source}", *args]


def assert_same_logits(theirs):
    ids = torch.randint(280, (2, 24))
    torch.testing.assert_close(workflows.load("run")(ids), theirs(ids).logits)


def test_finetuning_takes_the_shape_and_tokenizer_and_then_needs_no_source(litrig, gpt2):
    litrig(*finetune("gpt2-folder"))
    assert_same_logits(gpt2)
    assert workflows.load("run").tokenizer.vocabulary == Tokenizer.find("gpt2-folder").vocabulary
    Path("gpt2-folder").rename("gone")
    assert "Resuming at step 1" in litrig(*finetune("gpt2-folder", "--trainer.max_steps=2"))
    assert "Resuming at step 2" in litrig("fit", "--run_dir=run", "--trainer.max_steps=3")
    card = (workflows.export("run/checkpoints/last.ckpt", "export") / "README.md").read_text()
    assert "started from the weights of `gpt2-folder`" in card and "base_model" not in card


def test_the_source_is_read_once(litrig, gpt2):
    with mock.patch.object(foreign_weights, "load_pretrained", wraps=foreign_weights.load_pretrained) as load:
        litrig(*finetune("gpt2-folder"))
    assert load.call_count == 1


def test_a_bare_state_dict(litrig, gpt2):
    torch.save(as_nanogpt(gpt2) | {"_orig_mod.transformer.h.0.attn.bias": torch.ones(1, 1, 24, 24)}, "last.pth")
    assert "comes with no tokenizer" in litrig(*finetune("last.pth"), status=2)
    printed = litrig(*finetune("last.pth", "--model.heads=3", "--data.tokenizer=gpt2-folder"))
    assert "Left out 1 causal masks" in printed and "records neither --model.heads" in printed
    assert_same_logits(gpt2)


def test_nanogpts_checkpoint(litrig, gpt2):
    for block in gpt2.transformer.h:
        block.mlp.act = torch.nn.GELU()
    weights = {name: weight for name, weight in as_nanogpt(gpt2).items() if not name.endswith("bias")}
    torch.save({"model": weights, "model_args": {"n_head": 3}, "best_val_loss": torch.tensor(1.5)}, "ckpt.pt")
    litrig(*finetune("ckpt.pt", "--data.tokenizer=gpt2-folder"))
    assert_same_logits(gpt2)


def test_what_does_not_fit_is_named(litrig, gpt2):
    assert "net.blocks.2.attention_norm.weight: absent" in litrig(
        *finetune("gpt2-folder", "--model.layers=3"), status=2
    )
    assert "--model.heads 3, not 2" in litrig(*finetune("gpt2-folder", "--model.heads=2"), status=2)
    torch.save(as_nanogpt(gpt2, "") | {"transformer.extra.weight": torch.ones(2)}, "extra.pth")
    options = ["--model.heads=3", "--data.tokenizer=gpt2-folder"]
    assert "transformer.extra.weight: (2,) -> absent" in litrig(*finetune("extra.pth", *options), status=2)
    assert "is a GPT, and its weights do not fit a TRNTR" in litrig(
        "fit", "--config=trntr-demo", "--init_from=gpt2-folder", status=2
    )
    for content in ({"model_state": {}}, {"model_state_dict": {}, "config": argparse.Namespace()}):
        torch.save(content, "theirs.pt")
        assert "networks that litrig does not have" in litrig(*finetune("theirs.pt"), status=2)
    assert "takes its shape from --init_from" in litrig(
        "fit", "--config=gpt-finetune", "--data.path=play.txt", status=2
    )
