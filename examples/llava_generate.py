"""vitpack's image features drive the language model of a LLaVA checkpoint.

python examples/llava_generate.py CHECKPOINT cat.jpg "USER: <image> What is it? ASSISTANT:"
"""

import sys

import torch
from transformers import AutoTokenizer, LlavaForConditionalGeneration

import vitpack


def generate(checkpoint: str, image: str, token_ids: list[int], length: int = 20) -> list[int]:
    encoder = vitpack.load(checkpoint, precision="float32")
    prompt = encoder.expand_prompt(token_ids, [image])
    features = encoder.image_features([image])

    llava = LlavaForConditionalGeneration.from_pretrained(checkpoint)
    del llava.model.vision_tower, llava.model.multi_modal_projector
    with torch.no_grad():
        rows = llava.get_input_embeddings()(torch.tensor(prompt.token_ids))
        for positions, image_rows in zip(prompt.image_positions, features, strict=True):
            rows[positions] = image_rows.to(rows)
    return llava.generate(inputs_embeds=rows[None], max_new_tokens=length, do_sample=False)[
        0
    ].tolist()


if __name__ == "__main__":
    checkpoint, image, question = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    answer = generate(checkpoint, image, tokenizer(question).input_ids)
    print(tokenizer.decode(answer, skip_special_tokens=True))
