"""The zoo's Qwen models."""

import transformers as hf

from support.saved import IMAGE_TOKEN, LANGUAGE

BOUNDS = {"shortest_edge": 56 * 56, "longest_edge": 200 * 170}
_SHAPE = {"depth": 3, "num_heads": 2, "patch_size": 14}
_LATER = {**_SHAPE, "hidden_size": 144, "intermediate_size": 200, "out_hidden_size": 96}
_TABLE = {**_LATER, "num_position_embeddings": 49}


def _qwen(name, vision, **text):
    def make(path):
        config = getattr(hf, f"{name}Config")(
            vision_config=vision, text_config={**LANGUAGE, **text}, image_token_id=IMAGE_TOKEN
        )
        model = getattr(hf, f"{name}ForConditionalGeneration")(config)
        return model, hf.Qwen2VLImageProcessorPil(size=dict(BOUNDS), image_std=[0.4, 0.5, 0.6])

    return make


MAKERS = {
    "qwen2": _qwen("Qwen2VL", {**_SHAPE, "embed_dim": 144, "hidden_size": 96, "mlp_ratio": 2}),
    "qwen2.5": _qwen(
        "Qwen2_5_VL",
        {**_LATER, "window_size": 84, "fullatt_block_indexes": [1]},
        rope_parameters={"rope_type": "default", "mrope_section": [4, 4, 4]},
    ),
    "qwen3": _qwen("Qwen3VL", {**_TABLE, "deepstack_visual_indexes": [1, 0]}),
    "qwen3.5": _qwen("Qwen3_5", _TABLE, layer_types=["full_attention"]),
}
