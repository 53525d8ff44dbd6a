"""vitpack's text features drive a diffusers SDXL pipeline, which loads no text encoder.

python examples/sdxl_prompt.py CHECKPOINT "a red bicycle" out.png [STEPS]
"""

import sys

import torch
from diffusers import StableDiffusionXLPipeline
from PIL import Image

import vitpack


def paint(checkpoint: str, prompt: str, steps: int = 30) -> Image.Image:
    first, second = (
        vitpack.load(checkpoint, subfolder=folder, precision="float32").text_features(
            prompt, layers=[-2]
        )
        for folder in ("text_encoder", "text_encoder_2")
    )
    hidden = torch.cat([first.hidden, second.hidden], dim=2)

    unused = dict.fromkeys(["text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"])
    pipeline = StableDiffusionXLPipeline.from_pretrained(checkpoint, **unused).to(hidden.device)
    return pipeline(
        prompt_embeds=hidden,
        pooled_prompt_embeds=second.pooled,
        negative_prompt_embeds=torch.zeros_like(hidden),
        negative_pooled_prompt_embeds=torch.zeros_like(second.pooled),
        num_inference_steps=steps,
        generator=torch.Generator().manual_seed(0),
    ).images[0]


if __name__ == "__main__":
    checkpoint, prompt, output, *steps = sys.argv[1:]
    paint(checkpoint, prompt, *map(int, steps)).save(output)
