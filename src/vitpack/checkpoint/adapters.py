"""A PEFT adapter. LoRA is merged into each weight as that is read, so it costs nothing to run."""

import re
from collections import defaultdict
from collections.abc import Collection
from functools import partial

import numpy as np

from vitpack.arrays.dtypes import HostArray, as_float32
from vitpack.checkpoint.files import Place
from vitpack.checkpoint.parameters import Change, belongs_to, every_spelling
from vitpack.checkpoint.tensors import FileTensors, digest_of
from vitpack.checkpoint.wrappers import without_wrappers
from vitpack.errors import CheckpointError
from vitpack.families.base import Architecture, Config, Stored

ADAPTER_CONFIG = "adapter_config.json"
_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_KEY = re.compile(r"(.+?)\.(lora_.+|token_adapter\.trainable_tokens_delta)")
_APPLIED = ("lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights")
_TOKEN_ROWS, _ROWS = "trainable_token_indices", "token_adapter.trainable_tokens_delta"
# These choose what is trained, or how. The weights tell all that came of them.
_HARMLESS = """auto_mapping base_model_name_or_path revision peft_type peft_version task_type
inference_mode r rank_pattern target_modules target_parameters exclude_modules modules_to_save
layers_to_transform layers_pattern lora_dropout bias lora_bias use_dora fan_in_fan_out eva_config
megatron_core qalora_group_size ensure_weight_tying runtime_config"""
_KNOWN = {*_APPLIED, _TOKEN_ROWS, *_HARMLESS.split()}
_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora", "pissa", "olora")

Pieces = dict[str, str]  # from a piece's role, such as "lora_A.weight", to its name in the file


class Adapter:
    def __init__(self, place: Place, config: Config) -> None:
        self._place, self._config = place, config
        if (method := config.get("peft_type", "LORA")) != "LORA":
            raise self._refusal(f"the method {method}")
        name = place.files.require(*(place.folder + name for name in _FILES)).name
        self._tensors = FileTensors(place, name, _plain_names)
        self._used: set[str] = set()
        self.changes: dict[str, dict[str, Change]] = defaultdict(dict)  # by part, and by our name

    @property
    def has_head(self) -> bool:
        """Whether it brings a classifier's head, which its base may lack."""
        heads = {"classifier.weight", "head.weight", "timm_model.head.weight"}
        return not heads.isdisjoint(self._tensors.names)

    def fit(self, base: Architecture) -> None:
        """Fills in `changes`, or refuses."""
        self._assign(base)
        unknown = [key for key, value in self._config.items() if value and key not in _KNOWN]
        if self._used and (start := self._config.get("init_lora_weights")) not in _STARTS:
            raise self._refusal(f"init_lora_weights={start!r}")
        if self._used and unknown:
            raise self._refusal(unknown[0])

    def digest(self) -> str:
        """Empty if it changes nothing that vitpack runs."""
        settings = [self._config.get(key) for key in (*_APPLIED, _TOKEN_ROWS)]
        return digest_of(self._tensors, self._used, settings) if self._used else ""

    def _assign(self, base: Architecture) -> None:
        spec, owners = base.spec, defaultdict[str, list[tuple[str, str, Stored]]](list)
        depth = max(tower.transformer.depth for tower in (spec.image, spec.text) if tower)
        for part, names in base.names.items():
            for ours, stored in every_spelling(names, depth):
                owners[stored.name].append((part, ours, stored))
        for target, pieces in self._targets(owners).items():
            found = owners.get(target, [])
            if len({part for part, _, _ in found} & {"image", "text"}) > 1:
                found = [each for each in found if each[0] == self._trained_tower()]
            if not found and not _changes_nothing(target, base):
                raise CheckpointError(
                    f"the adapter {self._place} changes {target}, for which its base model has no "
                    "place; check base_model_name_or_path"
                )
            for part, ours, stored in found:
                merge = partial(
                    self._merged, target, pieces, is_table=ours in ("tokens", "positions")
                )
                self.changes[part][ours] = Change(stored, merge, replaces="" in pieces)
                self._used.update(pieces.values())

    def _targets(self, known: Collection[str]) -> dict[str, Pieces]:
        """By the name of the parameter that they change. A piece with no role replaces it."""
        targets: dict[str, Pieces] = defaultdict(dict)
        for name in self._tensors.names:
            if match := _KEY.fullmatch(name):
                # MultiheadAttention takes out_proj's weight as it is, unless PEFT wraps it all.
                parent = match[1].removesuffix(".out_proj")
                is_wrapped = f"{parent}.lora_A.weight" in self._tensors.names
                if f"{parent}.in_proj_weight" in known and not is_wrapped:
                    continue
                kind = "bias" if match[2] == "lora_B.bias" else "weight"
                fused = f"{match[1]}.in_proj_{kind}"  # of torch's MultiheadAttention
                targets[fused if fused in known else f"{match[1]}.{kind}"][match[2]] = name
            else:
                targets[name][""] = name
        return targets

    def _trained_tower(self) -> str:
        """For names with no prefix, which either tower of the base could have."""
        kind = trained_class(self._config)
        if "Vision" not in kind and "Text" not in kind:
            raise CheckpointError(
                f"the adapter {self._place} does not say which tower it is for; "
                "set base_model_name_or_path to a checkpoint of that tower alone"
            )
        return "text" if "Text" in kind else "image"

    def _merged(self, target: str, pieces: Pieces, base: HostArray, is_table: bool) -> HostArray:
        own = {role: as_float32(self._tensors.read(name)) for role, name in pieces.items()}
        module, weight = target.rpartition(".")[0], own.pop("") if "" in own else as_float32(base)
        try:
            if _ROWS in own:
                weight = weight.copy()
                weight[self._token_rows(module)] = own.pop(_ROWS)
            if "lora_B.bias" in own:
                rank = len(self._tensors.read(f"{module}.lora_A.weight"))
                weight = weight + self._scale(module, rank) * own.pop("lora_B.bias")
            return self._with_lora(module, weight, own, is_table) if own else weight
        except (LookupError, TypeError, ValueError, re.error) as error:
            raise CheckpointError(
                f"the adapter {self._place} does not fit its base model at {target} ({error!r}); "
                "check base_model_name_or_path"
            ) from error

    def _with_lora(
        self, module: str, weight: HostArray, own: dict[str, HostArray], is_table: bool
    ) -> HostArray:
        roles = (
            ("lora_embedding_A", "lora_embedding_B")
            if is_table
            else ("lora_A.weight", "lora_B.weight")
        )
        down, up = (array.reshape(len(array), -1) for array in map(own.pop, roles))
        matrix = weight.T if is_table else weight.reshape(len(weight), -1)
        rank, scale = len(down), self._scale(module, len(down))
        if (len(up), down.shape[1]) != matrix.shape:
            raise ValueError(f"it is for a weight of {[len(up), down.shape[1]]}")
        merged = (up * scale) @ down
        merged += matrix
        # These two start from a part of the weight itself, which PEFT takes out of it.
        if self._config.get("init_lora_weights") == "pissa" and weight.ndim == 2 and not is_table:
            left, values, right = np.linalg.svd(matrix, full_matrices=False)
            merged -= (left[:, :rank] * values[:rank]) @ right[:rank]
        elif self._config.get("init_lora_weights") == "olora" and weight.ndim == 2 and not is_table:
            left, right = np.linalg.qr(matrix)
            merged -= scale * left[:, :rank] @ right[:rank]
        for role, lengths in own.items():  # DoRA
            if not role.startswith("lora_magnitude_vector"):
                raise self._refusal(role)
            merged *= (lengths.reshape(-1) / np.linalg.norm(merged, axis=1))[:, None]
        return np.ascontiguousarray(merged.T) if is_table else merged.reshape(weight.shape)

    def _scale(self, module: str, rank: int) -> float:
        patterns = (self._config.get("alpha_pattern") or {}).items()
        fitting = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = float(next(fitting, self._config.get("lora_alpha", 8)))
        return float(alpha / rank**0.5 if self._config.get("use_rslora") else alpha / rank)

    def _token_rows(self, module: str) -> list[int]:
        rows = self._config[_TOKEN_ROWS]
        if isinstance(rows, dict):
            rows = {module.endswith(ending): own for ending, own in rows.items()}[True]
        return list(rows)

    def _refusal(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"the adapter {self._place} uses {what}, which is not implemented; merge it with "
            "PEFT's merge_and_unload, save the result, and load that"
        )


def trained_class(config: Config) -> str:
    """The class of transformers that PEFT wrapped, if the adapter's config names it."""
    mapping = config.get("auto_mapping")
    return str(mapping.get("base_model_class", "")) if isinstance(mapping, dict) else ""


def _plain_names(stored: Collection[str]) -> dict[str, str]:
    peft = re.compile(r"^base_model\.model\.|\b(base_layer|modules_to_save(\.default)?)\.")
    return {peft.sub("", without_wrappers(name)): name for name in stored}


def _changes_nothing(target: str, base: Architecture) -> bool:
    """Whether it is a language model's weight, or one that the towers leave unused."""
    parts = base.names.values()
    if not any(belongs_to(names, target) for names in parts):
        return base.spec.projector is not None or base.spec.family.startswith("BLIP")
    return any(target.removeprefix(p).startswith(n.unused) for n in parts for p in n.prefixes)
