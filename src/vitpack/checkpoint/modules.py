"""sentence-transformers' list of modules: the encoder, and what follows it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from vitpack.arrays.dtypes import as_float32
from vitpack.checkpoint.files import Place, damaged, is_inner_path, read_json
from vitpack.checkpoint.tensors import FileTensors, digest_of, find_weights
from vitpack.errors import CheckpointError
from vitpack.families.base import Architecture, Config
from vitpack.nn.head import ACTIVATIONS, Head, HostLinear, normalize
from vitpack.spec import PoolingMode, TokenPooling

MODULES = "modules.json"
_ENCODERS = ("CLIPModel", "Transformer")  # the second has replaced the first
_OLD_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    **{name: name for name in ("mean_sqrt_len_tokens", "lasttoken")},
    "weightedmean_tokens": "weightedmean",
}
_LIMITS = (
    ("sentence_bert_config.json", "max_seq_length"),
    ("tokenizer_config.json", "model_max_length"),
)
_VECTOR = "sentence_embedding"


@dataclass(frozen=True)
class Modules:
    encoder: Place  # where transformers' files are
    pooling: tuple[PoolingMode, ...] = ()
    later: tuple[tuple[str, Place], ...] = ()  # each Dense and Normalize
    prompts: Mapping[str, str] = field(default_factory=dict, hash=False)

    @classmethod
    def read(cls, place: Place, path: Path) -> "Modules":
        try:
            listed = [(each["type"], each["path"]) for each in json.loads(path.read_bytes())]
            first, *later = kinds = [_kind(name) for name, _ in listed]
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise damaged(
                path, "it is not a list of modules, each with a type and a path"
            ) from error
        if not all(is_inner_path(folder) for _, folder in listed):
            raise damaged(path, "a module's path is not within the checkpoint")
        pools = later[:1] == ["Pooling"]
        if first not in _ENCODERS or set(later[pools:]) - {"Dense", "Normalize"}:
            raise CheckpointError(
                f"{path} lists the sentence-transformers modules {', '.join(kinds)}; after the "
                "model, only Pooling and then Dense and Normalize are implemented"
            )
        encoder, *places = (place.within(folder) for _, folder in listed)
        _refuse_settings(place, encoder)
        prompts = _prompts(place)
        if set(later) <= {"Normalize"}:  # which `normalize=` stands for
            return cls(encoder, prompts=prompts)
        pooling = _pooling_modes(places[0]) if pools else ()
        return cls(encoder, pooling, tuple(zip(later, places, strict=True))[pools:], prompts)

    def applied_to(self, model: Architecture) -> Architecture:
        if (text := model.spec.text) and text.pooling == "mean" and self.pooling in [(), ("mean",)]:
            text = replace(text, positions=min([text.positions, *self._limits().values()]))
            has_dense = any(kind == "Dense" for kind, _ in self.later)
            shorter = () if has_dense else model.spec.shorter_dimensions
            return replace(model, spec=replace(model.spec, text=text, shorter_dimensions=shorter))
        if text:
            self._refuse_shorter_texts(text.positions)
        if not self.pooling:
            return model
        if model.spec.image is None or model.spec.text or model.spec.projector:
            raise CheckpointError(
                f"{self.encoder} has a Pooling module, which is implemented only for an image "
                "tower by itself, and as the mean for EmbeddingGemma 2"
            )
        pooling = TokenPooling(self.pooling, normed=model.spec.image.final_norm == "tokens")
        tower, names = (
            replace(model.spec.image, pooling=pooling, projection=None),
            model.names["image"],
        )
        names = replace(names, unused=(*names.unused, "head.", "attn_pool."))
        return replace(
            model, spec=replace(model.spec, image=tower), names={**model.names, "image": names}
        )

    def _limits(self) -> dict[tuple[str, str], int]:
        """On a text's length, by the file and the key that set each."""
        found = {(name, key): _settings(self.encoder, name).get(key) for name, key in _LIMITS}
        return {place: limit for place, limit in found.items() if isinstance(limit, int)}

    def _refuse_shorter_texts(self, positions: int) -> None:
        for (name, key), limit in self._limits().items():
            if limit < positions:
                raise CheckpointError(
                    f"{self.encoder} cuts texts to {limit} tokens, which is not implemented; "
                    f"to use all {positions}, remove {key} from its {name}"
                )

    def head(self) -> Head:
        return Head([normalize if kind == "Normalize" else _dense(at) for kind, at in self.later])

    def digest(self) -> str:
        steps: list[Any] = list(self.pooling)
        for kind, place in self.later:
            tensors = _weights(place) if kind == "Dense" else None
            steps.append(digest_of(tensors, tensors.names, _activation(place)) if tensors else kind)
        return " ".join(steps)


def _kind(class_path: str) -> str:
    """Only the library's own classes are known by their short names."""
    is_own = class_path.startswith("sentence_transformers.")
    return class_path.rpartition(".")[2] if is_own else class_path


def _settings(place: Place, name: str = "config.json") -> Config:
    return read_json(path) if (path := place.optional(name)) else {}


def _prompts(top: Place) -> dict[str, str]:
    given = _settings(top, "config_sentence_transformers.json").get("prompts") or {}
    return {name: prompt for name, prompt in given.items() if isinstance(prompt, str)}


def _refuse_settings(top: Place, encoder: Place) -> None:
    whole = _settings(top, "config_sentence_transformers.json")
    own = _settings(encoder, "sentence_bert_config.json")
    changes = {key: own.get(key) for key in ("do_lower_case", "query_length")}
    steps = (own.get("processing_kwargs") or {}).values()
    changes["processing_kwargs"] = any(set(each) - {"padding", "truncation"} for each in steps)
    changes["truncate_dim"] = whole.get("truncate_dim")
    changes["default_prompt_name"] = (whole.get("prompts") or {}).get(
        whole.get("default_prompt_name")
    )
    for kind, call in (own.get("modality_config") or {}).items():
        usual = "last_hidden_state" if call.get("method") == "forward" else "pooler_output"
        changes[f"modality_config for {kind}"] = call.get("method_output_name") not in (None, usual)
    if used := [key for key, value in changes.items() if value]:
        raise CheckpointError(
            f"{top} sets sentence-transformers' {used[0]}, which is not implemented"
        )


def _pooling_modes(place: Place) -> tuple[PoolingMode, ...]:
    config = read_json(place.files.require(f"{place.folder}config.json"))
    if config.get("include_prompt") is False:
        raise CheckpointError(f"{place} sets include_prompt to false, which is not implemented")
    old = [mode for key, mode in _OLD_MODES.items() if config.get(f"pooling_mode_{key}")]
    old.sort(key=get_args(PoolingMode).index)
    given: Any = config.get("pooling_mode") or old or "mean"
    modes = tuple(given) if isinstance(given, list) else (given,)
    if any(mode not in _OLD_MODES.values() for mode in modes):
        raise CheckpointError(f"{place} has the pooling mode {given!r}, which is not implemented")
    return modes


def _weights(place: Place) -> FileTensors:
    return FileTensors(place, find_weights(place), lambda names: {name: name for name in names})


def _activation(place: Place) -> str:
    name = str(_settings(place).get("activation_function", "torch.nn.Tanh"))
    return name.rpartition(".")[2] if name.startswith("torch.") else name


def _dense(place: Place) -> HostLinear:
    config, tensors, activation = _settings(place), _weights(place), _activation(place)
    if activation not in ACTIVATIONS:
        raise CheckpointError(f"{place} has the activation {activation}, which is not implemented")
    if any(
        config.get(f"module_{side}_name") not in (None, _VECTOR) for side in ("input", "output")
    ):
        raise CheckpointError(f"{place} is a Dense module for tokens, which is not implemented")
    own = {name: as_float32(tensors.read(name)).copy() for name in tensors.names}
    if "linear.weight" not in own:
        raise CheckpointError(f"the weight linear.weight of {place} is missing")
    return HostLinear(
        own["linear.weight"],
        own.get("linear.bias"),
        activation,
        bool(config.get("use_residual")),
        own.get("residual.weight"),
    )
