import json
import shutil
from pathlib import Path

import lightning
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn import functional as F

from litrig import workflows
from litrig.core import UserError
from litrig.datamodules import ExampleFiles
from litrig.datamodules.prepare import prepare_chats
from litrig.lit_models import PretrainedLM
from tests.inputs import synthetic_text
from tests.processes import Command
from tests.projects import assert_same_weights, history, last_checkpoint, signal_at
from tests.tiny_models import CHATML, synthetic_chats, tiny_model, write_chats

IDS = torch.arange(5, 45).view(2, 20)


def fit_args(run_dir, *extra):
    if not Path("chats.jsonl").exists():
        write_chats()
    base = "tiny" if Path("tiny").exists() else tiny_model()
    options = [
        "--trainer.max_steps=3",
        "--trainer.log_every_n_steps=1",
        "--model.lr=0.01",
        "--samples.max_new_tokens=4",
    ]
    return [
        "fit",
        "--config=lm-lora",
        f"--model.pretrained={base}",
        "--data.path=chats.jsonl",
        *options,
        f"--run_dir={run_dir}",
        *extra,
    ]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bloom", "mamba", "gemma2"])
def test_a_packed_batch_has_the_loss_and_gradient_of_its_examples_alone(architecture):
    """GPT-2 has too few positions for a packed row, and Bloom and Mamba take no positions."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base = tiny_model(architecture=architecture)
    chats = synthetic_chats(7)
    prepare_chats(write_chats(chats=chats), "data", base, val_fraction=0)
    (batch,) = ExampleFiles("data", batch_size=7).train_dataloader()
    assert len(batch["input_ids"]) < 7
    module = PretrainedLM(base, "full").eval()
    assert module.net.reads_packed_rows or architecture in ("bloom", "mamba")
    loss = module.training_values(batch, logged=False)["loss"]
    loss.backward()

    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    losses = []
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"][:-1])
        logits = model(ids[None, :-1]).logits[0]
        losses.append(F.cross_entropy(logits[len(prompt) - 1 :], ids[len(prompt) :], reduction="none"))
    torch.cat(losses).mean().backward()
    torch.testing.assert_close(loss, torch.cat(losses).mean())
    for ours, theirs in zip(module.net.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    predicted = module.predict_step(batch, 0)
    torch.testing.assert_close(predicted["loss"], torch.stack([losses[index].mean() for index in predicted["index"]]))


def test_a_checkpoint_holds_only_what_is_trained(litrig):
    tiny_model(shape={"hidden_size": 256, "intermediate_size": 1024})
    printed = litrig(*fit_args("run", "--samples.held_out=0", "--trainer.max_steps=5", "--backup.url=store"))
    checkpoint = last_checkpoint("run")
    assert all(".lora_" in name for name in checkpoint["state_dict"])
    adapter = sum(weight.nbytes for weight in checkpoint["state_dict"].values())
    allowed = 4 * adapter + Path("tiny/tokenizer.json").stat().st_size
    assert Path("run/checkpoints/last.ckpt").stat().st_size < allowed < Path("tiny/model.safetensors").stat().st_size
    assert f"3 checkpoints of {3 * adapter / 1e6:.1f} MB" in printed
    module = workflows.load("run")
    with pytest.raises(RuntimeError, match=r"Missing key.*lora_A"):
        module.load_state_dict(dict(list(checkpoint["state_dict"].items())[1:]))


def test_a_changed_base_is_refused_and_a_moved_one_is_not(litrig):
    litrig(*fit_args("whole"))
    litrig(*fit_args("run", signal_at("on_after_backward", 0)), status=143)
    Path("tiny").rename("moved")
    assert "does not exist" in litrig("generate", "run", "--chat=a", status=2)
    tiny_model(seed=1)
    for command in (fit_args("run"), ["validate", "run"], ["generate", "run"], ["export", "run", "--out=out"]):
        assert "The base model has changed" in litrig(*command, status=2)
    assert "fingerprint" in litrig(*fit_args("other", "--init_from=run"), status=2)
    tiny_model(template="!" + CHATML)
    litrig(*fit_args("run"), status=2)
    litrig("generate", "run", "--chat=a", "--max_new_tokens=2", "--pretrained=moved")
    litrig(*fit_args("run", "--model.pretrained=moved"))
    assert_same_weights("whole", "run")


@pytest.mark.parametrize("method", ["qlora", "full"])
def test_the_other_methods_resume_exactly(litrig, method):
    options = [f"--model.method={method}", "--trainer.val_check_interval=1", "--model.activation_checkpointing=true"]
    litrig(*fit_args("whole", *options))
    litrig(*fit_args("run", *options, signal_at("on_after_backward", 1)), status=143)
    litrig(*fit_args("run", *options))
    assert_same_weights("whole", "run")
    assert workflows.load("run").net.is_quantized == (method == "qlora")


@pytest.mark.parametrize(
    ("architecture", "option"),
    [
        *[("llama", f"method={method}") for method in ("lora", "qlora", "full")],
        ("llama", "targets=[lm_head, q_proj]"),
        ("gpt2", "method=qlora"),
    ],
)
def test_a_merged_export_opens_in_transformers_and_in_litrig(litrig, architecture, option):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tiny_model(architecture=architecture)
    litrig(*fit_args("run", f"--model.{option}"))
    trained, expected = workflows.load("run"), workflows.validate("run")
    assert not torch.allclose(trained(IDS), AutoModelForCausalLM.from_pretrained("tiny")(IDS).logits, atol=0.01)
    litrig("export", "run", "--out=export")
    shutil.rmtree("tiny")
    model, tokenizer = AutoModelForCausalLM.from_pretrained("export"), AutoTokenizer.from_pretrained("export")
    torch.testing.assert_close(model(IDS).logits, trained(IDS), atol=1e-4, rtol=0)
    prompt = tokenizer.apply_chat_template(synthetic_chats()[0][:1], add_generation_prompt=True, return_tensors="pt")
    theirs = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt["input_ids"].size(1) :]
    ours = workflows.generate("export", chat=synthetic_chats()[0][:1], max_new_tokens=8, temperature=0)
    assert ours == tokenizer.decode(theirs).removesuffix("<|im_end|>").lstrip()
    assert workflows.validate("export", data={"path": "chats.jsonl"}) == pytest.approx(expected, rel=1e-4)
    assert not any(str(Path.cwd()) in path.read_text() for path in Path("export").glob("*.json"))


def test_an_adapter_opens_in_peft_and_from_the_hub(litrig, hub):
    from peft import AutoPeftModelForCausalLM

    litrig(*fit_args("run"))
    litrig("export", "run", "--out=export", "--adapter", "--push=someone/adapter")
    expected = workflows.load("run")(IDS)
    torch.testing.assert_close(AutoPeftModelForCausalLM.from_pretrained("export")(IDS).logits, expected)
    torch.testing.assert_close(workflows.load("hf://someone/adapter")(IDS), expected)
    assert "holds an adapter" in litrig("export", "run", "--out=merged", "--push=someone/adapter", status=2)
    litrig("export", "run", "--out=merged", "--push=someone/merged", "--bf16")
    torch.testing.assert_close(workflows.load("hf://someone/merged")(IDS), expected, atol=0.03, rtol=0)
    assert "holds an adapter" in litrig(*fit_args("other", "--model.pretrained=export"), status=2)


def test_it_learns_to_answer_and_to_stop_and_prints_as_it_goes(litrig):
    """The base has no template, and an end token that its generation settings lack."""
    tiny_model(template=None, kind="pieces", eos_token="</s>")
    write_chats(
        chats=[[question, {"role": "assistant", "content": "the <b>king"}] for question, _ in synthetic_chats()]
    )
    options = [
        "--model.method=full",
        "--trainer.max_steps=30",
        "--samples.prompts=[a fool]",
        "--samples.max_new_tokens=20",
    ]
    printed = litrig(*fit_args("run", *options))
    assert "no chat template" in printed
    assert 'Sample at step 30: "a fool"\n  -> "the <b>king"' in Path("run/train.log").read_text()
    assert "<pre>the &lt;b&gt;king</pre>" in workflows.report("run").read_text()
    pieces = []
    assert workflows.generate("run", chat="now", temperature=0, on_text=pieces.append) == "the <b>king"
    assert len(pieces) > 3 and "".join(pieces) == "the <b>king"
    assert litrig("generate", "run", "--chat=now", "--temperature=0").startswith("the <b>king\n")
    assert workflows.generate("run", "User: a\nAssistant:", temperature=0) == "User: a\nAssistant: the <b>king"


class StopWhileSampling(lightning.Callback):
    def on_validation_epoch_start(self, trainer, module):
        from litrig.core import stop

        module.net.model.get_output_embeddings().register_forward_hook(
            lambda _, inputs, logits: stop.note(15) if logits.size(1) == 1 else None
        )


def test_samples_change_no_weight_and_do_not_delay_a_stop(litrig):
    options = ["--model.dropout=0.2", "--trainer.val_check_interval=1", "--samples.temperature=1"]
    assert "Sample at" not in litrig(*fit_args("plain", *options, "--samples.held_out=0"))
    litrig(*fit_args("run", *options, f"--trainer.callbacks+={__name__}.StopWhileSampling"), status=143)
    assert litrig(*fit_args("run", *options)).count("Sample at step") == 4
    assert_same_weights("plain", "run")
    assert history("plain", "val/loss") == history("run", "val/loss")


def test_chats_and_text_in_one_run_each_with_a_loss(litrig):
    write_chats("mix/talk.jsonl")
    Path("mix/book.txt").write_text(synthetic_text(9000))
    litrig(*fit_args("run", "--data.path=mix", "--data.context=64", "--data.weights={talk: 2, book: 1}"))
    metrics = workflows.validate("run")
    rows = pq.read_table(workflows.predict("run")).to_pandas()
    is_talk = rows["index"] >= len(rows) - 4
    for name, own in (("val/loss", rows), ("val/loss/book", rows[~is_talk]), ("val/loss/talk", rows[is_talk])):
        assert metrics[name] == pytest.approx((own["loss"] * own["tokens"]).sum() / own["tokens"].sum(), rel=1e-5)


class WithAHead(PretrainedLM):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.extra = torch.nn.Linear(2, 2)


def test_a_subclass_resumes_and_its_own_weights_are_not_lost_in_an_export(litrig):
    assert "WARNING" not in litrig(
        *fit_args("run", f"--model={__name__}.WithAHead", "--model.pretrained=tiny", "--trainer.val_check_interval=1")
    )
    assert "extra.weight" in workflows.load("run").state_dict()
    assert "extra.weight, extra.bias would be lost" in litrig("export", "run", "--out=export", status=2)


def test_token_files_serve_too(litrig):
    Path("a.txt").write_text(synthetic_text(3000))
    data = ["--data=TokenFiles", "--data.path=a.txt", "--data.context=16"]
    assert "val/bits_per_byte" in litrig(*fit_args("run", *data))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model.pretrained=null"], "Give --model.pretrained"),
        (["--model.pretrained=./nowhere"], "does not exist"),
        (["--model.targets=[q_proj, query]"], "has query, and the model's layers are down_proj"),
        (["--model.rank=0"], "--model.rank must be above 0"),
        (["--data.context=5"], "Left out 36 of 36 train examples as too long"),
        (["--samples.prompts=" + "~" * 300], "and the model sees 256"),
    ],
)
def test_bad_options(litrig, options, message):
    assert message in litrig(*fit_args("run", *options), status=2)


def test_models_that_are_refused():
    with pytest.raises(UserError, match="is no causal language model"):
        PretrainedLM(tiny_model("bert", "bert"))
    config = Path(tiny_model(), "config.json")
    own_code = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | own_code))
    Path("tiny/own.py").write_text("open('ran', 'w')")
    with pytest.raises(UserError, match="needs code of its own"):
        PretrainedLM("tiny")
    assert not Path("ran").exists()


def test_data_of_another_template_is_refused(litrig):
    prepare_chats(write_chats(), "data", tiny_model("other", template="!" + CHATML))
    assert "another chat template" in litrig(*fit_args("run", "--data.path=data"), status=2)


@pytest.mark.slow
def test_four_bits_on_two_ranks_and_compiled_blocks(litrig):
    command = Command(fit_args("ranks", "--model.method=qlora", "--trainer.devices=2", "--data.batch_size=4"), "log")
    assert command.wait() == 0, command.text
    litrig(*fit_args("alone", "--model.method=qlora"))
    litrig(*fit_args("plain"))
    litrig(*fit_args("compiled", "--model.compile=true"))
    for pair in (("ranks", "alone"), ("compiled", "plain")):
        first, second = ([loss for _, loss in history(run, "train/loss")] for run in pair)
        assert first == pytest.approx(second, rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
def test_on_a_gpu_it_resumes_exactly_and_exports(litrig, method):
    options = [
        f"--model.method={method}",
        "--trainer.accelerator=gpu",
        "--trainer.devices=1",
        "--trainer.deterministic=true",
    ]
    litrig(*fit_args("whole", *options))
    litrig(*fit_args("run", *options, signal_at("on_after_backward", 1)), status=143)
    litrig(*fit_args("run", *options))
    assert_same_weights("whole", "run")
    litrig("export", "run", "--out=export")
    exported = workflows.validate("export", data={"path": "chats.jsonl"})
    assert exported["val/loss"] == pytest.approx(workflows.validate("run")["val/loss"], rel=0.02)
