"""GraphMERT from a RoBERTa or a BERT: tiny ones made here, and a real one from the Hub."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

from litrig import workflows
from litrig.core.tokenizer import Tokenizer
from litrig.datamodules import ChainGraphs
from litrig.datamodules.prepare import prepare_graphs
from litrig.datamodules.prepare.demo import demo_code_files
from litrig.lit_models import GraphMERT
from litrig.workflows.inference import completion
from tests.inputs import synthetic_code, synthetic_sentences
from tests.tiny_models import tiny_bert


def tiny_roberta(folder, kind=transformers.RobertaForMaskedLM):
    tokenizer = Tokenizer.train_words([path.read_text() for path in synthetic_code(Path("code"))], 300)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    config = transformers.RobertaConfig(vocab_size=320, max_position_embeddings=130, initializer_range=0.5, **shape)
    model = kind(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight)
    model.save_pretrained(folder)
    Path(folder, "tokenizer.json").write_text(tokenizer.definition)
    return model


def plain_inputs(batch):
    """The roots alone, padded as RoBERTa wants them, and where the masked ones are."""
    grid = batch["grid"][:, :128]
    is_root = (grid >= 0) & (batch["slots"][grid] < 128)
    inputs = {"input_ids": torch.where(is_root, batch["tokens"][grid], 1), "attention_mask": is_root}
    return inputs, is_root


@torch.no_grad()
def logits_of_both(ours, theirs, batch):
    inputs, is_root = plain_inputs(batch)
    plain = theirs.lm_head(theirs.roberta(**inputs).last_hidden_state[is_root][batch["mlm_rows"]])
    return ours.net.vocabulary_logits(ours.net.token_head(ours(batch)[batch["mlm_rows"]])), plain


def test_without_leaves_a_pretrained_start_gives_the_sources_logits():
    theirs = tiny_roberta("roberta")
    prepare_graphs("code", "graphs", tokenizer="roberta")
    data = ChainGraphs("graphs")
    data.store.arrays["graphs"] = data.store.arrays["graphs"].copy()
    data.store.arrays["graphs"]["tails"] = 0
    ours = GraphMERT("roberta", **data.model_settings).eval()
    torch.testing.assert_close(*logits_of_both(ours, theirs, next(iter(data.val_dataloader()))), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_start_from_bert_gives_its_logits_too():
    theirs = tiny_bert()
    synthetic_sentences("sentences.jsonl")
    prepare_graphs("sentences.jsonl", "graphs", tokenizer="bert")
    data = ChainGraphs("graphs")
    data.store.arrays["graphs"] = data.store.arrays["graphs"].copy()
    data.store.arrays["graphs"]["tails"] = 0
    ours, batch = GraphMERT("bert", **data.model_settings).eval(), next(iter(data.train_dataloader()))
    inputs, is_root = plain_inputs(batch)
    logits = ours.net.vocabulary_logits(ours.net.token_head(ours(batch)))
    torch.testing.assert_close(logits, theirs(**inputs).logits[is_root], atol=1e-4, rtol=1e-4)


def test_an_uncased_model_completes_with_the_texts_spelling(monkeypatch):
    tiny_bert()
    synthetic_sentences("s.jsonl", 30)
    workflows.fit(
        "graphmert-extract", "run", model={"pretrained": "bert"}, data={"path": "s.jsonl"}, trainer={"max_steps": 1}
    )
    monkeypatch.setattr(completion, "_search_tails", lambda *_, **__: [[("evora", 0.5), ("##ora", 0.3), ("lima", 0.1)]])
    rows = workflows.complete("run", text="Ann was born in Évora.", head="Ann", relation="birthPlace")
    assert [row["tail"] for row in rows] == ["Évora", "lima"]


def test_a_source_without_a_head_is_named_and_the_run_outlives_it(litrig):
    tiny_roberta("roberta", transformers.RobertaModel)
    fit = ["fit", "--config=graphmert-codebert", "--model.pretrained=roberta", "--data.path=code", "--run_dir=run"]
    fit += ["--data.num_workers=0", "--data.batch_size=4", "--trainer.accelerator=cpu"]
    assert "roberta has no LM head" in litrig(*fit, "--trainer.max_steps=1")
    shutil.rmtree("roberta")
    assert "Resuming at step 1" in litrig(*fit, "--trainer.max_steps=2")
    assert workflows.load("run").hparams["pretrained_shape"]["width"] == 16
    assert workflows.validate("run")["val/relation_loss"] > 0


def test_data_of_another_tokenizer_is_refused(litrig):
    tiny_roberta("roberta")
    prepare_graphs("code", "graphs", vocab_size=280)
    fit = ["fit", "--config=graphmert-codebert", "--model.pretrained=roberta", "--data.path=graphs", "--run_dir=run"]
    assert "another vocabulary" in litrig(*fit, status=2)


@pytest.mark.hub
def test_roberta_base_keeps_nine_tenths_of_its_accuracy_before_any_training():
    name = "FacebookAI/roberta-base"
    prepare_graphs(demo_code_files(Path()), "graphs", tokenizer=name)
    data = ChainGraphs("graphs", batch_size=16)
    ours, theirs = (
        GraphMERT(name, **data.model_settings).eval(),
        transformers.AutoModelForMaskedLM.from_pretrained(name),
    )
    right, masked = torch.zeros(2), 0
    for batch, _ in zip(data.val_dataloader(), range(4), strict=False):
        right += torch.stack(
            [(x.argmax(-1) == batch["mlm_targets"]).sum() for x in logits_of_both(ours, theirs, batch)]
        )
        masked += len(batch["mlm_targets"])
    print(f"GraphMERT {right[0] / masked:.3f}, RoBERTa {right[1] / masked:.3f}, of {masked} masked tokens")
    assert right[1] / masked > 0.25
    assert right[0] >= 0.9 * right[1]


def test_a_run_that_started_pretrained_passes_on_its_head_count(litrig):
    tiny_roberta("roberta")
    common = ["--data.path=code", "--data.num_workers=0", "--data.batch_size=4", "--trainer.max_steps=1"]
    fit = ["fit", "--config=graphmert-codebert", *common]
    litrig(*fit, f"--model.pretrained={Path('roberta').absolute()}", "--run_dir=run")
    assert str(Path.cwd()) not in (workflows.export("run", "export") / "config.json").read_text()
    shape = ["--model.pretrained=null", "--model.layers=2", "--model.width=16", "--model.inner=24"]
    again = [*fit, *shape, "--model.vocab_size=320", "--init_from=export", "--run_dir=again"]
    assert "--model.heads 2, not 8" in litrig(*again, status=2)
    litrig(*again, "--model.heads=2")
