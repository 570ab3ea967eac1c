"""A patched model of transformers gives the results of the same model unpatched."""

import copy
import inspect
import pickle

import pytest

import rutile
from tests.support import ROOT, finish, heavy, on_gpu, panics, start_python

torch = pytest.importorskip("torch", reason="PyTorch is optional, and is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is optional, and is not installed")
pytestmark = pytest.mark.slow

DEVICE = "cuda" if on_gpu() else "cpu"
FAMILIES = {
    "Llama": {},
    "Mistral": {"sliding_window": 8},
    "Qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "tie_word_embeddings": True},
    "Qwen3": {},
    "Mixtral": {"num_local_experts": 4, "output_router_logits": True},
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
}


EVERY_FAMILY = ["Llama", *(pytest.param(family, marks=heavy) for family in FAMILIES if family != "Llama")]


def small_model(family, **changes):
    sizes = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    options = sizes | heads | tokens | FAMILIES[family] | changes
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(initializer_range=0.2, **options)
    return getattr(transformers, f"{family}ForCausalLM")(config).to(DEVICE)


def pair(family, **changes):
    return rutile.patch_model(small_model(family, **changes), quiet=True), small_model(family, **changes)


def batch():
    """Gives ids, and a mask that pads one sequence on the left."""
    ids = torch.randint(1, 101, (2, 20), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    return ids, (torch.arange(20) >= torch.tensor([[0], [7]])).long().to(DEVICE)


def check_training(ours, theirs, ids, tolerance=1e-4, **inputs):
    results = []
    for model in (ours, theirs):
        model.train().zero_grad()
        loss = model(ids, **{"labels": ids, **inputs}).loss
        loss.backward()
        results.append([loss, *(each.grad for each in model.parameters())])
    for found, wanted in zip(*results, strict=True):
        assert found.dtype == wanted.dtype
        assert (found - wanted).norm() <= tolerance * wanted.norm()


def check_generation(ours, theirs, ids, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    found, wanted = (each.eval().generate(ids, **options) for each in (ours, theirs))
    assert torch.equal(found.sequences, wanted.sequences)
    torch.testing.assert_close(found.logits, wanted.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_training(family):
    (ours, theirs), (ids, _) = pair(family), batch()
    check_training(ours, theirs, ids)
    assert ours(ids, labels=ids).logits is None


@heavy
@pytest.mark.parametrize("family", FAMILIES)
def test_training_on_a_padded_batch(family):
    ids, mask = batch()
    check_training(*pair(family), ids, attention_mask=mask, labels=ids.where(mask.roll(1, 1) * mask == 1, -100))


@pytest.mark.parametrize("family", EVERY_FAMILY)
@pytest.mark.parametrize("cache", ["dynamic", pytest.param("static", marks=heavy)])
def test_generation_from_a_padded_batch(family, cache):
    ids, mask = batch()
    models = pair(family, output_router_logits=False)
    check_generation(*models, ids, attention_mask=mask, cache_implementation=cache, max_new_tokens=4)


def test_several_tokens_after_a_cache_and_the_logits_of_an_evaluation():
    (ours, theirs), (ids, _) = pair("Llama"), batch()
    with torch.no_grad():
        cache = ours.eval()(ids[:, :12], use_cache=True).past_key_values
        found = ours(ids[:, 12:], past_key_values=cache, labels=ids[:, 12:]).logits
        torch.testing.assert_close(found, theirs(ids).logits[:, 12:], atol=1e-4, rtol=1e-4)


def test_checkpointing_and_a_trainers_count():
    (ours, theirs), (ids, _) = pair("Llama"), batch()
    ours.gradient_checkpointing_enable()
    calls = []
    ours.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    check_training(ours, theirs, ids, use_cache=False, num_items_in_batch=torch.tensor(70))
    assert len(calls) == 2


@heavy
def test_packed_sequences():
    positions = (torch.arange(20, device=DEVICE) % 12).expand(2, -1)
    check_training(*pair("Llama"), batch()[0], position_ids=positions, use_cache=False)


@heavy
def test_compiled_into_one_graph():
    (ours, theirs), (ids, _) = pair("Llama", num_hidden_layers=1), batch()
    check_training(torch.compile(ours, fullgraph=True, backend="aot_eager"), theirs, ids)


@pytest.fixture
def few_graphs():
    """Makes it an error to compile a graph for each length."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=3):
        yield


@heavy
@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_training_on_padded_batches_under_inductor(family, few_graphs):
    """The second batch has another length, which makes the graph's shapes symbolic."""
    (ours, theirs), (ids, mask) = pair(family, num_hidden_layers=1, output_router_logits=False), batch()
    compiled, labels = torch.compile(ours, fullgraph=True), ids.where(mask.roll(1, 1) * mask == 1, -100)
    for length in (20, 17, 18, 19):
        inputs = {"attention_mask": mask[:, :length].clone(), "labels": labels[:, :length].clone()}
        check_training(compiled, theirs, ids[:, :length].clone(), **inputs)


@heavy
def test_generation_from_a_padded_batch_under_inductor(few_graphs):
    (ours, theirs), (ids, mask) = pair("Llama", num_hidden_layers=1), batch()
    ours.forward = torch.compile(ours.forward, fullgraph=True)
    check_generation(ours, theirs, ids, attention_mask=mask, max_new_tokens=6)


@pytest.mark.needs_gpu
def test_generation_compiles_its_steps_for_a_static_cache(few_graphs):
    (ours, theirs), (ids, mask) = pair("Llama", num_hidden_layers=1), batch()
    options = {"attention_mask": mask, "cache_implementation": "static", "max_new_tokens": 6}
    found, wanted = ours.eval().generate(ids, **options), theirs.eval().generate(ids, disable_compile=True, **options)
    assert torch.equal(found, wanted)


@heavy
@pytest.mark.parametrize("family", ["Qwen3", "Mixtral"])
def test_autocast(family):
    # With every expert chosen, rounding cannot change the choice.
    (ours, theirs), (ids, _) = pair(family, num_experts_per_tok=4, output_router_logits=False), batch()
    for model in (ours, theirs):
        model.forward = torch.autocast(DEVICE, torch.bfloat16)(model.forward)
    check_training(ours, theirs, ids, tolerance=0.1)


def test_hooks_still_see_their_modules():
    (ours, theirs), (ids, _) = pair("Llama"), batch()
    for model in (ours, theirs):
        layer = model.model.layers[0]
        for module in (model.lm_head, layer.post_attention_layernorm, layer.self_attn.k_proj, layer.mlp.act_fn):
            module.register_forward_hook(lambda module, inputs, output: output / 2)
    check_training(ours, theirs, ids)


def test_a_hook_on_all_modules_sees_them():
    def halve(module, inputs, output):
        return output / 2 if isinstance(module, torch.nn.Linear) else output

    with torch.nn.modules.module.register_module_forward_hook(halve):
        check_training(*pair("Llama"), batch()[0])


@pytest.mark.parametrize("family", ["Llama", pytest.param("Mixtral", marks=heavy)])
def test_changes_after_the_patch_take_effect(family):
    models = pair(family)
    for model in models:
        mlp = model.model.layers[0].mlp
        getattr(mlp, "experts", mlp).act_fn = torch.nn.Tanh()
        model.lm_head.bias = torch.nn.Parameter(torch.linspace(0, 3, 101, device=DEVICE))
    check_training(*models, batch()[0])


def test_a_mask_that_is_learned_gets_its_gradient():
    models, bias = pair("Llama"), torch.linspace(-2, 2, 800, device=DEVICE).view(2, 1, 20, 20).requires_grad_()
    ids, _ = batch()
    losses = (each.train()(ids, attention_mask=bias, labels=ids).loss for each in models)
    torch.testing.assert_close(*(torch.autograd.grad(loss, bias) for loss in losses), atol=1e-5, rtol=1e-3)


def test_a_label_that_is_negative_but_not_ignored_panics():
    (ours, _), (ids, _) = pair("Llama"), batch()
    with panics("not one of the 101 classes"):
        ours.train()(ids, labels=-torch.ones_like(ids))


def test_it_is_saved_and_copied_as_before(tmp_path):
    (ours, theirs), (ids, _) = pair("Llama"), batch()
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    assert type(theirs.model.norm) is not type(ours.model.norm), "other models are not affected"
    for duplicate in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(duplicate.model.norm) is type(ours.model.norm)
        check_training(duplicate, theirs, ids)
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert torch.equal(loaded(ids).logits, theirs(ids).logits)


def test_it_says_what_it_left_alone(capsys):
    model = rutile.patch_model(small_model("Llama", hidden_act="gelu", attention_dropout=0.1), quiet=True)
    rutile.patch_model(model, keep_logits=True)
    patched, left_alone = capsys.readouterr().err.splitlines()
    assert "5 x LlamaRMSNorm" in patched
    for part in ("2 x LlamaMLP (its activation is not SiLU)", "(it has dropout)", "`keep_logits`", "15 x Linear"):
        assert part in left_alone
    ids, _ = batch()
    assert model.train()(ids, labels=ids).logits.shape == (2, 20, 101)
    rutile.patch_model(transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=12, vocab_size=50257)))
    assert "patched: nothing" in capsys.readouterr().err
    with pytest.raises(TypeError, match="a model of transformers, not a Linear"):
        rutile.patch_model(torch.nn.Linear(2, 2))


def test_ddp_and_fsdp_on_two_ranks():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = finish(
        start_python(*launcher, "-m", "tests.frameworks.train_on_two_ranks", cwd=ROOT, CUDA_VISIBLE_DEVICES="")
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("agrees") == 4
