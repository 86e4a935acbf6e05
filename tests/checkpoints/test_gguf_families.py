"""The newer families as GGUF. transformers reads some back, and plain torch checks the rest."""

import gguf
import pytest
import torch
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    ByT5Tokenizer,
    GemmaTokenizer,
    PreTrainedTokenizerFast,
    Qwen2Tokenizer,
    Qwen3_5Tokenizer,
)

from cloud_agents.checkpoints.gguf.families import gguf_refusal
from cloud_agents.checkpoints.gguf.pre_tokenizer import PreTokenizer
from tests.support.families import SIZES
from tests.support.samples import pretrained, save_tokenizer

pytestmark = pytest.mark.two_jobs

TOKENS = torch.arange(5, 25)[None]
OWN = {"vocab_size": 258, "eos_token_id": 257, "pad_token_id": 0, "initializer_range": 0.1}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
GEMMA_4 = {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
GEMMA_4 |= {"global_head_dim": 32, "hidden_size_per_layer_input": 32}
GEMMA_4 |= {"vocab_size_per_layer_input": 258}
GRANITE_4 = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_state": 8}
GRANITE_4 |= {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96}
CL100K = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def config_of(model_type, **changes):
    return AutoConfig.for_model(model_type, **SIZES | OWN | changes)


def test_a_tokenizer_that_is_written_in_python_is_refused_by_name():
    assert "no tokenizer.json" in gguf_refusal(config_of("llama"), ByT5Tokenizer())


def split_by(pattern, behavior="removed", invert=True, **more):
    core = Tokenizer(models.BPE({"a": 0}, [], **more))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(pattern), behavior, invert=invert)
    core.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.fixture
def exported(lab, command):
    """Train LoRA on such a model, write `out/model.gguf`, and return the trained model."""

    def exported(config, *flags, tokenizer=None, **settings):
        is_multimodal = config.get_text_config() is not config
        auto = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
        torch.manual_seed(0)
        model = auto.from_config(config)
        for vector in (each for each in model.state_dict().values() if each.dim() == 1):
            vector += 0.2 * torch.randn_like(vector)
        model.save_pretrained("base")
        save_tokenizer("base")
        PreTrainedTokenizerFast.from_pretrained("base", **tokenizer or {}).save_pretrained("base")
        lab.add_agent()
        lab.train(**pretrained("base", lora={"r": 4}, learning_rate=0.01, max_steps=1) | settings)
        ended = command("export", f"output_dir={lab.output}", *flags, "--gguf", "--to", "out")
        assert ended.status == 0, ended.err
        return auto.from_pretrained(lab.output / "model").requires_grad_(False)

    return exported


def contents():
    """Return the file's keys, without the name of its architecture, and its tensors."""
    reader = gguf.GGUFReader("out/model.gguf")
    prefix = reader.fields["general.architecture"].contents() + "."
    keys = {name.removeprefix(prefix): each.contents() for name, each in reader.fields.items()}
    return keys, {each.name: torch.tensor(each.data).float() for each in reader.tensors}


def is_near(found, expected):
    return found.shape == expected.shape and (found - expected).norm() < 0.003 * expected.norm()


def test_qwen_3_5_with_experts_comes_out_of_its_multimodal_folder(exported):
    text = config_of("qwen3_5_moe_text", **QWEN_3_5 | EXPERTS, shared_expert_intermediate_size=64)
    tower = QWEN_TOWER | {"out_hidden_size": 64}
    trained = exported(AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=tower))
    read = AutoModelForCausalLM.from_pretrained("out", gguf_file="model.gguf", dtype=torch.float32)
    assert is_near(read(TOKENS).logits, trained(TOKENS).logits)


def test_phi_4_mini_has_its_rope_factors_and_the_context_of_the_short_ones(exported):
    factors = {"short_factor": [1.0, 1.5, 2, 3, 4, 5], "long_factor": [2.0, 3, 5, 8, 13, 21]}
    rope = {"rope_type": "longrope", "partial_rotary_factor": 0.75, **factors}
    config = config_of("phi3", rope_parameters=rope, original_max_position_embeddings=256)
    trained = exported(config, "run_name=my-Phi-3")
    keys, tensors = contents()
    assert (keys["context_length"], keys["rope.dimension_count"]) == (256, 12)
    scale = trained.model.rotary_emb.attention_scaling
    assert keys["rope.scaling.attn_factor"] == pytest.approx(scale) != 1
    for kind in ("short", "long"):
        assert tensors[f"rope_factors_{kind}.weight"].tolist() == factors[f"{kind}_factor"]
    assert keys["general.name"] == "my-Phi_3"  # llama.cpp goes by "phi-3" to change the tokenizer.


def test_gemma_4_has_its_layers_sizes_its_norms_as_they_are_and_its_frequencies(exported):
    kinds = {"layer_types": GEMMA_4["layer_types"] * 2, "num_hidden_layers": 4}
    shared = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    own = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    model = exported(config_of("gemma4_text", **GEMMA_4 | kinds | shared | own)).model
    keys, tensors = contents()
    assert keys["feed_forward_length"] == [each.mlp.up_proj.out_features for each in model.layers]
    assert keys["attention.head_count_kv"] == [2, 1, 2, 1]
    assert (keys["attention.key_length"], keys["attention.key_length_swa"]) == (32, 16)
    plain = keys["rope.freq_base"] ** -(torch.arange(16) / 16)
    assert is_near(plain / tensors["rope_freqs.weight"], model.rotary_emb.full_attention_inv_freq)
    assert torch.equal(tensors["output_norm.weight"], model.norm.weight)
    assert torch.equal(tensors["blk.1.layer_output_scale.weight"], model.layers[1].layer_scalar)
    assert is_near(tensors["per_layer_token_embd.weight"], model.embed_tokens_per_layer.weight)


def test_granite_4_has_its_mamba_layers_and_its_mlp_in_two_halves(exported):
    layer = exported(config_of("granitemoehybrid", **GRANITE_4, mamba_n_groups=2)).model.layers[0]
    keys, tensors = contents()
    assert keys["general.architecture"] == "granitehybrid"
    assert (keys["attention.head_count_kv"], keys["rope.scaling.finetuned"]) == ([0, 2], False)
    gate, up, down = (tensors[f"blk.0.ffn_{part}.weight"] for part in ("gate", "up", "down"))
    x = torch.randn(5, keys["embedding_length"])
    assert len(gate) == keys["feed_forward_length"]
    assert is_near(
        (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T, layer.shared_mlp(x)
    )
    assert is_near((-tensors["blk.0.ssm_a"]).log(), layer.mamba.A_log[:, None])
    assert torch.equal(tensors["blk.0.ssm_norm.weight"], layer.mamba.norm.weight.view(2, 64))
    assert torch.equal(tensors["blk.0.ssm_conv1d.weight"], layer.mamba.conv1d.weight[:, 0])


def test_ministral_3_has_yarn_and_its_temperature_for_both_programs(exported):
    attention = exported(config_of("ministral3", head_dim=16)).model.layers[0].self_attn
    keys, tensors = contents()
    assert (keys["rope.scaling.type"], keys["rope.scaling.factor"]) == ("yarn", 16)
    assert keys["attention.temperature_scale"] == keys["rope.scaling_beta"] == pytest.approx(0.1)
    # llama.cpp rotates a head's first row with its second, and transformers with its ninth.
    assert is_near(tensors["blk.0.attn_k.weight"][:4], attention.k_proj.weight[[0, 8, 1, 9]])


def test_the_special_tokens_of_a_call_show_in_an_answer_and_the_end_does_not(exported):
    calls = "{% for call in turn.tool_calls or [] %}<call>{{ call | tojson }}{% endfor %}"
    template = "{% for turn in messages %}{{ turn.content }}" + calls + "</s>{% endfor %}"
    own = {"chat_template": template, "mask_token": "<call>"}
    exported(config_of("llama", vocab_size=259), tokenizer=own, max_length=200)
    keys, _ = contents()
    kinds = dict(zip(keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"], strict=True))
    assert (kinds["<call>"], kinds["</s>"]) == (gguf.TokenType.USER_DEFINED, gguf.TokenType.CONTROL)


@pytest.mark.parametrize(
    "model_type",
    ["gemma3", "gemma4", "qwen3_5", "qwen3_5_moe", "mistral3", "ministral3", "phi3", "granite"],
)
def test_a_family_as_transformers_describes_it_is_not_refused(model_type):
    assert gguf_refusal(AutoConfig.for_model(model_type), split_by(CL100K)) is None


@pytest.mark.parametrize(
    ("model_type", "changes", "named"),
    [
        ("gpt_oss", {}, "the architecture gpt_oss"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob off"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "layers without experts"),
        ("qwen3_5_text", QWEN_3_5 | {"linear_key_head_dim": 8}, "linear_key_head_dim"),
        ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("gemma", {"tie_word_embeddings": False}, "lm_head"),
        ("gemma4_text", GEMMA_4 | {"use_bidirectional_attention": "all"}, "bidirectional"),
        ("gemma4_text", GEMMA_4 | {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gemma4_text", GEMMA_4 | {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        ("granitemoehybrid", GRANITE_4 | {"mamba_expand": 4}, "mamba_expand 4"),
        ("granitemoehybrid", GRANITE_4 | {"time_step_limit": (0.0, 1.0)}, "time_step_limit"),
        ("phi3", {"head_dim": 32}, "head_dim"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_named(model_type, changes, named):
    assert named in gguf_refusal(config_of(model_type, **changes), split_by(CL100K))


def test_yarn_is_refused_once_it_scales_the_attention():
    config = config_of("ministral3")
    config.rope_parameters["mscale"] = 2.0
    assert "YaRN that scales the attention" in gguf_refusal(config, split_by(CL100K))


def test_each_family_s_tokenizer_has_its_name_in_llama_cpp():
    named = [
        ("qwen35", Qwen3_5Tokenizer()),
        ("qwen2", Qwen2Tokenizer()),
        ("dbrx", split_by(CL100K)),
        ("llama-bpe", split_by(CL100K, "isolated", invert=False, ignore_merges=True)),
        ("gpt-4o", split_by(O200K)),
        (None, GemmaTokenizer()),
    ]
    for name, tokenizer in named:
        splitting = PreTokenizer(tokenizer)
        assert (splitting.name, splitting.unknown()) == (name, None)
    assert "this tokenizer" in gguf_refusal(config_of("llama"), split_by(CL100K, invert=False))


def test_a_token_that_swallows_space_is_refused_only_if_the_template_puts_space_by_it():
    tokenizer = split_by(O200K)
    tokenizer.add_tokens([AddedToken("<|end|>", rstrip=True)], special_tokens=True)
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content + '<|end|>' }}{% endfor %}"
    assert gguf_refusal(config_of("phi3"), tokenizer) is None
    tokenizer.chat_template = tokenizer.chat_template.replace("|>", "|> ")
    assert "<|end|> drops the space" in gguf_refusal(config_of("phi3"), tokenizer)
