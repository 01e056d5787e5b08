"""What matters on a GPU and can be seen without one: by counts of operations, saved bytes and graphs, and by mocks."""

import os
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from bitsandbytes import optim as bitsandbytes_optim
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from litrig.callbacks import EMA
from litrig.callbacks.data.seeds import seed_globals
from litrig.callbacks.resume.obstacles import obstacles
from litrig.core.parallel.ranks import _Channel
from litrig.datamodules import ChainGraphs
from litrig.datamodules.prepare import prepare_graphs
from litrig.lit_models import GPT, GraphMERT, MusicTransformer
from litrig.lit_models.language import losses
from litrig.lit_models.nets import layers
from litrig.lit_models.nets.gpt import SquaredReLU
from litrig.lit_models.optim import eight_bit
from litrig.lit_models.optim.muon import MuonWithAdamW
from litrig.workflows import trainer as make_trainer
from litrig.workflows.training.determinism import DeterministicKernels
from tests.inputs import synthetic_code
from tests.projects import assert_same_weights, gpt_args, last_checkpoint, signal_at
from tests.stock import Net

TINY = {"vocab_size": 23, "context": 16, "heads": 2, "width": 16}
CUDA = torch.device("cuda")


class Operations(TorchDispatchMode):
    """Counts the operations that would each launch a kernel, and notes the largest fp32 result."""

    def __init__(self):
        super().__init__()
        self.counts, self.largest_fp32 = Counter(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.counts[function.__name__] += 1
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            self.largest_fp32 = max(self.largest_fp32, result.numel())
        return result


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_half_precision_logits_are_never_all_in_fp32(reduction, monkeypatch):
    monkeypatch.setattr(losses, "_rows_at_once", lambda *_: 8)
    logits = torch.randn(4, 25, 50, dtype=torch.bfloat16, requires_grad=True)
    targets = torch.randint(50, (4, 25)).masked_fill(torch.rand(4, 25) < 0.2, -100)
    with Operations() as seen:
        loss = losses.token_losses(logits, targets, reduction)
        gradient = torch.autograd.grad(loss.sum(), logits)
    assert seen.largest_fp32 == 8 * 50
    expected = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction=reduction)
    torch.testing.assert_close((loss, gradient), (expected, torch.autograd.grad(expected.sum(), logits)))


def test_the_squared_relu_stays_in_half_precision_under_cuda_autocast():
    with torch._subclasses.FakeTensorMode(), mock.patch("torch.cuda.is_available", return_value=True):
        x = torch.empty(4, device="cuda", dtype=torch.float16)
        with torch.autocast("cuda", torch.float16):
            assert x.square().dtype == torch.float32
            assert SquaredReLU()(x).dtype == torch.float16


def test_averaging_takes_one_operation_for_any_number_of_weights():
    module, ema = GPT(layers=4, **TINY), EMA()
    ema.on_train_start(SimpleNamespace(global_step=0), module)
    with Operations() as seen:
        ema.on_train_batch_end(SimpleNamespace(global_step=1), module, None, None, 0)
    assert seen.counts == {"_foreach_lerp_.Scalar": 1}


def test_muon_takes_the_same_operations_for_any_number_of_layers():
    def operations(layer_count):
        weights = [torch.nn.Parameter(torch.randn(shape)) for shape in ((8, 8), (8, 24), (24, 8)) * layer_count]
        group = {"params": weights, "muon": True, "lr": 0.01, "weight_decay": 0.1}
        optimizer = MuonWithAdamW([group], (0.9, 0.95), 1e-8, momentum=0.95, fused=True)
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        optimizer.step()
        with Operations() as seen:
            optimizer.step()
        return seen.counts

    assert operations(2) == operations(12)


def test_graphmert_compiles_one_graph_for_all_its_blocks_and_batches(tmp_path, monkeypatch):
    prepare_graphs(synthetic_code(tmp_path / "code", 30), tmp_path / "graphs", vocab_size=330)
    data, graphs = ChainGraphs(tmp_path / "graphs", batch_size=3), []
    module = GraphMERT(**data.model_settings, layers=3, heads=2, width=16, inner=24)
    compile_ = torch.compile

    def counting(graph, _inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=counting, **options))
    torch.compiler.reset()
    module.compile_training()
    batches = list(data.train_dataloader())[:5]
    for batch in batches:
        module.training_values(batch, logged=False)["loss"].backward()
    assert len({len(batch["tokens"]) for batch in batches}) > 2
    assert len(graphs) == 1


def test_relative_attention_in_slices_is_the_same_and_skips_most_of_the_masked_half(monkeypatch):
    module, ids = MusicTransformer(**TINY | {"context": 256}, layers=1), torch.randint(23, (2, 256))
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    results, scores = [], []
    module.net.blocks[0].attention.relative.register_forward_hook(lambda _, __, bias: scores.append(bias.numel()))
    for queries in (256, 48):
        monkeypatch.setattr(layers, "_QUERIES_AT_ONCE", queries)
        loss = module.eval().training_values({"input_ids": ids, "targets": ids}, False)["loss"]
        results.append((loss, torch.autograd.grad(loss, list(module.parameters()))))
    torch.testing.assert_close(*results)
    assert sum(scores[1:]) < 0.6 * scores[0]


def test_8bit_adamw_keeps_32_bits_for_embeddings_and_a_run_with_8_goes_on(litrig, tokens, monkeypatch):
    def args(run_dir, *extra):
        options = ["--model.optimizer=adamw8bit", "--model.ngram_order=2", "--trainer.limit_val_batches=0"]
        return gpt_args(tokens, run_dir, *options, *extra, steps=4)

    def large_states(run_dir, role):
        (saved,) = last_checkpoint(run_dir)["optimizer_states"]
        (group,) = (group for group in saved["param_groups"] if group["name"] == role)
        states = [saved["state"][number] for number in group["params"]]
        tensors = [state.get("__bnb_optimizer_quant_state__", state)["state1"] for state in states]
        return {tensor.dtype for tensor in tensors if tensor.numel() >= 4096}

    litrig(*args("new"))
    assert (large_states("new", "embedding"), large_states("new", "matrix")) == ({torch.float32}, {torch.uint8})
    with monkeypatch.context() as patch:
        patch.setattr(eight_bit, "AdamW8bit", bitsandbytes_optim.AdamW8bit)
        litrig(*args("whole"))
        litrig(*args("run", signal_at("on_after_backward", 1)), status=143)
    litrig(*args("run"))
    assert large_states("run", "embedding") == {torch.uint8}
    assert_same_weights("whole", "run")


@pytest.mark.parametrize(
    ("is_one_machine", "has_interface", "others_agree", "backend"),
    [(True, False, 1, "gloo"), (False, False, 1, "nccl"), (False, True, 1, "gloo"), (False, True, 0, "nccl")],
)
def test_gloo_is_added_to_nccl_only_where_it_can_connect(is_one_machine, has_interface, others_agree, backend):
    if not has_interface:
        del os.environ["GLOO_SOCKET_IFNAME"]
    nccl = {"get_backend": lambda: "nccl", "all_reduce": lambda flag, _: flag.clamp_(max=others_agree)}
    with mock.patch.multiple("torch.distributed", new_group=mock.DEFAULT, **nccl) as mocks:
        assert _Channel(torch.device("cpu"), is_one_machine).patient_group
    assert {call.kwargs["backend"] for call in mocks["new_group"].call_args_list} == {backend}


def test_reseeding_seeds_as_torch_does_and_leaves_other_accelerators_alone():
    torch.manual_seed(2**40 + 5)
    expected = torch.rand(3)
    with mock.patch("torch.cuda.manual_seed_all") as cuda, mock.patch("torch.xpu.manual_seed_all") as xpu:
        seed_globals(2**40 + 5, torch.device("cpu"))
        assert torch.equal(torch.rand(3), expected)
        seed_globals(7, CUDA)
    cuda.assert_called_once_with(7)
    xpu.assert_not_called()


@pytest.mark.parametrize(
    ("make_module", "options", "is_exact"),
    [
        (lambda: GPT(layers=1, **TINY), {}, True),
        (lambda: GPT(layers=1, **TINY), {"deterministic": False}, False),
        (Net, {}, False),
    ],
)
def test_our_models_get_deterministic_kernels_on_a_gpu(make_module, options, is_exact):
    module, trainer = make_module(), make_trainer("run", accelerator="cpu", **options)
    trainer.strategy.connect(module)
    switches = [one for one in trainer.callbacks if isinstance(one, DeterministicKernels)]
    with mock.patch.object(type(trainer.strategy), "root_device", CUDA):
        for switch in switches:
            switch.setup(trainer, module, "fit")
        is_deterministic, causes = torch.are_deterministic_algorithms_enabled(), " ".join(obstacles(trainer))
        for switch in switches:
            switch.teardown(trainer, module, "fit")
    assert is_deterministic == is_exact
    assert ("--trainer.deterministic true" in causes) != is_exact
    assert not torch.are_deterministic_algorithms_enabled()


def test_every_fit_says_once_whether_it_resumes_exactly(litrig, tokens):
    printed = litrig(*gpt_args(tokens, "run", steps=1))
    assert (printed.count("This run resumes exactly."), printed.count("will not be exact")) == (1, 0)
    printed = litrig(*gpt_args(tokens, "timed", "--trainer.max_time=00:01:00:00", steps=1))
    assert (printed.count("This run resumes exactly."), printed.count("will not be exact")) == (0, 1)
