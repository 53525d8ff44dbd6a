"""Small VLMs with random weights, whole enough for vLLM to serve."""

import json

import transformers as hf
from safetensors.torch import load_file, save_file
from support.saved import randomise
from support.vlm_tokenizers import llava_tokenizer, qwen_tokenizer

# vLLM's attention takes only the usual widths of a head.
_LANGUAGE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 256 + 64,
    "bos_token_id": None,
    "eos_token_id": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
}
_TOWER = {"hidden_size": 128, "intermediate_size": 192, "patch_size": 14}
_QWEN_TOWER = {**_TOWER, "depth": 3, "num_heads": 2, "out_hidden_size": 128}


def _qwen(family, vision, **rope):
    tokenizer, names = qwen_tokenizer(), ("image", "video", "vision_start", "vision_end")
    rope |= {**_LANGUAGE["rope_parameters"], "mrope_section": [12, 10, 10]}
    config = getattr(hf, f"{family}Config")(
        vision_config={**_QWEN_TOWER, **vision},
        text_config={**_LANGUAGE, "rope_parameters": rope},
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in names},
    )
    images = hf.Qwen2VLImageProcessorPil(size={"shortest_edge": 56**2, "longest_edge": 200**2})
    return getattr(hf, f"{family}ForConditionalGeneration")(config), tokenizer, images, {}


def _llava():
    tokenizer = llava_tokenizer()
    vision = hf.CLIPVisionConfig(
        **_TOWER, image_size=56, num_hidden_layers=3, num_attention_heads=2
    )
    config = hf.LlavaConfig(
        vision_config=vision,
        text_config=hf.LlamaConfig(**_LANGUAGE),
        image_token_index=tokenizer.image_token_id,
        image_seq_length=16,
    )
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 56}, crop_size=56)
    settings = {"patch_size": 14, "num_additional_image_tokens": 1}
    settings["vision_feature_select_strategy"] = "default"
    return hf.LlavaForConditionalGeneration(config), tokenizer, images, settings


MAKERS = {
    "Qwen2.5-VL": lambda: _qwen("Qwen2_5_VL", {"window_size": 84, "fullatt_block_indexes": [1]}),
    "Qwen3-VL": lambda: _qwen(
        "Qwen3VL",
        {"num_position_embeddings": 49, "deepstack_visual_indexes": [0, 1]},
        mrope_interleaved=True,
    ),
    "LLaVA": _llava,
}


def save(name, folder):
    model, tokenizer, images, settings = MAKERS[name]()
    for part in (randomise(model), tokenizer, images):
        part.save_pretrained(folder)
    # vLLM knows LLaVA's tower only by the names in published checkpoints.
    weights = load_file(path := folder / "model.safetensors")
    tower = "vision_tower."
    renamed = {key.replace(tower, f"{tower}vision_model."): value for key, value in weights.items()}
    save_file({key: value.clone() for key, value in renamed.items()}, path, {"format": "pt"})
    (folder / "processor_config.json").write_text(json.dumps(settings))
    return folder
