"""Tiny models of transformers' architectures, built from their configs with seeded weights."""

# The tables are keyword arguments of configs, and read best as such.
# ruff: noqa: C408

import warnings
from dataclasses import dataclass

import torch
import transformers

WIDTH, WORDS, IMAGE_TOKEN = 64, 128, 127
# Each config takes those of these that it knows, under its own names or through its aliases.
_SMALL = dict(
    vocab_size=WORDS, hidden_size=WIDTH, intermediate_size=96, num_hidden_layers=2,
    num_attention_heads=2, num_key_value_heads=2, head_dim=32, max_position_embeddings=64,
    pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=0,
    encoder_layers=1, decoder_layers=1, num_decoder_layers=1, decoder_attention_heads=2,
    encoder_ffn_dim=96, decoder_ffn_dim=96, d_ff=96, d_kv=32, ffn_dim=96,
    num_experts=4, num_local_experts=4, n_routed_experts=4, num_experts_per_tok=2,
    moe_intermediate_size=32, shared_expert_intermediate_size=32,
    image_size=32, patch_size=8, projection_dim=32,
)  # fmt: skip


def _config(config_class, settings):
    """A small config. A dict in `settings` is for a part with a config of its own."""
    defaults = config_class()
    aliases = config_class.attribute_map
    known = defaults.to_dict()
    values = {aliases.get(k, k): v for k, v in _SMALL.items() if aliases.get(k, k) in known}
    for key, value in settings.items():
        is_part = key in config_class.sub_configs and "model_type" not in value
        values[key] = _config(type(getattr(defaults, key)), value).to_dict() if is_part else value
    return config_class(**values)


def _randomize(model):
    """transformers' own weights are so small that a wrong layer would hardly show."""
    for name, parameter in model.named_parameters():
        # A state's decay and time steps have ranges outside of which it overflows.
        if "A_log" in name or "dt_bias" in name or "time_" in name:
            continue
        # These are in no checkpoint: loading computes them anew.
        if name in (model._keys_to_ignore_on_save or ()):
            continue
        noise = torch.randn(parameter.shape)
        if parameter.ndim > 1:
            is_stack = parameter.ndim == 3 and "expert" in name
            parameter.copy_(noise * (WIDTH if is_stack else parameter[0].numel()) ** -0.5)
        elif "bias" in name:
            parameter.copy_(0.1 * noise)
        else:
            parameter.copy_(1 + 0.1 * noise)


def _inputs(names):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, IMAGE_TOKEN - 4, (2, 12), generator=generator)
    with_image = ids.clone()
    with_image[:, 2:6] = IMAGE_TOKEN

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    choices = {
        "text": {"input_ids": ids},
        "target": {"decoder_input_ids": ids[:, :6].flip(1)},
        "image": {"pixel_values": normal(2, 3, 32, 32)},
        "mel": {"input_features": normal(2, 32, 32)},
        "wave": {"input_values": normal(2, 400)},
        "prompt": {"input_ids": with_image},
        "patches": {
            "pixel_values": normal(32, 3 * 2 * 8 * 8),
            "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
            "mm_token_type_ids": (with_image == IMAGE_TOKEN).int(),
        },
    }
    return {key: value for name in names.split() for key, value in choices[name].items()}


@dataclass(frozen=True)
class Architecture:
    kind: str
    class_name: str
    inputs: str
    settings: dict

    def build(self):
        """The same float32 model each time, in eval mode."""
        # Importing some of the models warns of what torch has deprecated.
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.no_grad():
            warnings.simplefilter("ignore", DeprecationWarning)
            torch.manual_seed(0)
            model_class = getattr(transformers, self.class_name)
            model = model_class(_config(model_class.config_class, self.settings))
            _randomize(model)
        return model.float().eval()

    def run(self, model):
        """The model's output for fixed inputs."""
        inputs = {
            name: value.to(model.dtype) if value.is_floating_point() else value
            for name, value in _inputs(self.inputs).items()
        }
        with torch.no_grad():
            outputs = model(**inputs)
        if "logits_per_image" in outputs:
            return torch.cat([outputs.text_embeds, outputs.image_embeds]).float()
        return (outputs["logits"] if "logits" in outputs else outputs[0]).float()


def _family(kind, inputs, head, **rows):
    """A row is a class's name, less its usual `head`, and what its config needs beyond _SMALL."""
    made = {}
    for name, row in rows.items():
        stem, settings = (row, {}) if isinstance(row, str) else row
        class_name = stem if "For" in stem or stem.endswith("Model") else stem + head
        own = {key: value for key, value in settings.items() if key != "inputs"}
        made[name] = Architecture(kind, class_name, settings.get("inputs", inputs), own)
    return made


_LATENT = dict(
    kv_lora_rank=32, q_lora_rank=32, qk_rope_head_dim=16, qk_nope_head_dim=16, v_head_dim=32,
    head_dim=16, first_k_dense_replace=1, n_group=1, topk_group=1,
)  # fmt: skip
_TOWERS = dict(text_config={}, vision_config={})
_FOUR_PATCHES = dict(text_config={}, vision_config=dict(patch_size=16))
_STAGES = dict(hidden_sizes=[32, 64], depths=[1, 1], out_features=None, out_indices=None)
_WAVE = dict(
    conv_dim=[32, 32], conv_stride=[5, 4], conv_kernel=[10, 4], num_conv_pos_embeddings=16,
    num_conv_pos_embedding_groups=2,
)  # fmt: skip
_MROPE = dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[4, 6, 6]))
_QWEN_VL = dict(inputs="prompt patches", image_token_id=IMAGE_TOKEN, text_config=_MROPE)

# fmt: off
ARCHITECTURES: dict[str, Architecture] = {
    **_family(
        "decoder", "text", "ForCausalLM",
        gpt2="GPT2LMHeadModel", gpt_bigcode="GPTBigCode",
        llama=("Llama", dict(num_key_value_heads=1, attention_bias=True)),
        qwen2=("Qwen2", dict(tie_word_embeddings=True)), qwen3="Qwen3", gemma="Gemma",
        gemma2="Gemma2", phi3="Phi3", gpt_neox="GPTNeoX", falcon="Falcon", bloom="Bloom",
        opt=("OPT", dict(word_embed_proj_dim=32)), mpt="Mpt", gptj=("GPTJ", dict(rotary_dim=16)),
    ),
    **_family(
        "encoder", "text", "ForMaskedLM",
        bert="Bert", roberta="RobertaForSequenceClassification",
        distilbert=("DistilBert", dict(hidden_dim=96)),
        deberta_v2=("DebertaV2ForSequenceClassification", dict(
            relative_attention=True, pos_att_type=["p2c", "c2p"], pooler_hidden_size=WIDTH)),
        modernbert=("ModernBert", dict(cls_token_id=1, sep_token_id=2)),
        albert=("Albert", dict(embedding_size=32)), nomic_bert="NomicBert",
        jina_embeddings_v3="JinaEmbeddingsV3",
    ),
    **_family(
        "encoder-decoder", "text target", "ForConditionalGeneration",
        t5=("T5", dict(decoder_start_token_id=0)), bart="Bart",
        marian=("MarianMTModel", dict(decoder_vocab_size=WORDS)),
    ),
    **_family(
        "experts", "text", "ForCausalLM",
        mixtral="Mixtral", qwen2_moe="Qwen2Moe", qwen3_moe="Qwen3Moe", phimoe="Phimoe",
        deepseek_v3=("DeepseekV3", _LATENT), gpt_oss="GptOss",
        llama4_text=("Llama4", dict(intermediate_size_mlp=96)), granitemoe="GraniteMoe",
        jamba=("Jamba", dict(
            attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False, mamba_dt_rank=32)),
        dbrx=("Dbrx", dict(
            attn_config=dict(kv_n_heads=2, clip_qkv=8.0, rope_theta=1e4),
            ffn_config=dict(ffn_hidden_size=96, moe_num_experts=4, moe_top_k=2))),
        switch_transformers=("SwitchTransformersForConditionalGeneration", dict(
            inputs="text target", num_decoder_layers=2, num_sparse_encoder_layers=1,
            num_sparse_decoder_layers=1, decoder_start_token_id=0)),
    ),
    **_family(
        "state-space", "text", "ForCausalLM",
        mamba=("Mamba", dict(time_step_rank=32, use_bias=True)),
        mamba2=("Mamba2", dict(num_heads=4, n_groups=1, state_size=16, chunk_size=8)),
        rwkv=("Rwkv", dict(attention_hidden_size=WIDTH)),
    ),
    **_family(
        "vision", "image", "ForImageClassification",
        vit="ViT", dinov2="Dinov2",
        dinov2_swiglu=("Dinov2", dict(use_swiglu_ffn=True, mlp_ratio=3)),
        swin=("Swin", dict(
            patch_size=4, embed_dim=32, depths=[1, 1], num_heads=[2, 2], num_attention_heads=[2, 2],
            num_layers=2, window_size=4)),
        convnext=("ConvNext", dict(_STAGES, num_stages=2, patch_size=4)),
        resnet=("ResNet", dict(_STAGES, embedding_size=32)),
    ),
    **_family(
        "speech", "wave", "ForCTC",
        whisper=("WhisperForConditionalGeneration", dict(
            inputs="mel target", num_mel_bins=32, max_source_positions=16, max_target_positions=32,
            begin_suppress_tokens=None)),
        wav2vec2=("Wav2Vec2", _WAVE), wavlm=("WavLM", _WAVE),
    ),
    **_family(
        "multimodal", "text image", "ForConditionalGeneration",
        clip=("CLIPModel", _TOWERS),
        siglip=("SiglipModel", dict(_TOWERS, text_config=dict(projection_size=WIDTH))),
        blip=("Blip", dict(_TOWERS, text_config=dict(encoder_hidden_size=WIDTH, sep_token_id=2))),
        llava=("Llava", dict(_FOUR_PATCHES, inputs="prompt image", image_token_index=IMAGE_TOKEN)),
        gemma3=("Gemma3", dict(
            _FOUR_PATCHES, inputs="prompt image", image_token_index=IMAGE_TOKEN,
            mm_tokens_per_image=4)),
        qwen2_vl=("Qwen2VL", dict(
            _QWEN_VL, vision_config=dict(depth=1, embed_dim=32, num_heads=2))),
        qwen3_vl_moe=("Qwen3VLMoe", dict(_QWEN_VL, vision_config=dict(
            depth=1, num_heads=2, out_hidden_size=WIDTH, num_position_embeddings=16,
            deepstack_visual_indexes=[0]))),
    ),
}
# fmt: on

QUICK = ("gpt2", "bert", "t5", "mixtral", "mamba", "vit", "whisper", "llava")
