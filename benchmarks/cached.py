"""Remembers DINOv2's answer for each view, for benchmarks that fit the same images many times."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from bayes_transfer.data.images import Picture
from bayes_transfer.networks import dinov2
from bayes_transfer.networks.extractors import FeatureExtractor
from bayes_transfer.utils.files import cache_root, read_tensors, write_tensors

# The backbone stays frozen, since the answers are remembered by their pixels alone.
PINNED: dict[str, Any] = {"method": "head", "backbone": dinov2.NAME, "image_size": 112}


def _by_name(method: Callable[..., Any]) -> Callable[..., Any]:
    """A file is decoded and resized once."""
    known: dict[object, Any] = {}

    def remembering(picture: Picture, *arguments: Any, **named: Any) -> Any:
        key = (picture.name, *arguments, *named.items())
        if key not in known or picture.name.endswith("]"):
            known[key] = method(picture, *arguments, **named)
        return known[key]

    return remembering


@contextmanager
def remembered(name: str) -> Iterator[None]:
    """Within it every fit must use `PINNED`. What was computed is kept for the next run."""
    path, real = cache_root() / "views" / f"{name}.safetensors", FeatureExtractor._groups
    known = read_tensors(path)[0] if path.exists() else {}
    before, widths = len(known), dict[str, int]()

    def feature_groups(
        extractor: FeatureExtractor, pixels: Tensor, names: object = ()
    ) -> dict[str, Tensor]:
        keys = [hashlib.sha1(view.cpu().numpy().tobytes()).hexdigest() for view in pixels]
        if new := [i for i, key in enumerate(keys) if key not in known or not (i or widths)]:
            found = real(extractor, pixels[new], ())
            widths.update({block: part.shape[1] for block, part in found.items()})
            for i, row in zip(new, torch.cat(list(found.values()), 1).half().cpu(), strict=True):
                known.setdefault(keys[i], row.clone())
        joined = torch.stack([known[key].float() for key in keys]).to(pixels.device)
        return dict(zip(widths, joined.split(list(widths.values()), 1), strict=True))

    with (
        patch.object(FeatureExtractor, "_groups", feature_groups),
        patch.object(Picture, "open", _by_name(Picture.open)),
        patch.object(Picture, "centre", _by_name(Picture.centre)),
    ):
        yield
    if len(known) > before:
        write_tensors(path, known)
