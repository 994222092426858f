"""Region proposals from clicks, with SAM 2.1 (Ravi et al., 2024) as `transformers` implements it."""

from typing import Protocol, cast

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from dgseg.data.cache import compute_cache_key
from dgseg.errors import DgsegError
from dgseg.files import parse_json, read_text
from dgseg.hardware import Hardware
from dgseg.labelling.caching import Arrays
from dgseg.media.images import Pixels
from dgseg.modelfile.hub import fetch_file
from dgseg.modelfile.tensors import load_state_dict_strict, read_tensors
from dgseg.models.settings import Normalisation

_HINT = "Region proposals need the config.json and model.safetensors of a SAM 2.1 model."
_CONFIG_KEYS = ("vision_config", "prompt_encoder_config", "mask_decoder_config")


class RegionModel(Protocol):
    cache_key: str
    """Identifies the weights."""

    def embed(self, image: Pixels) -> Arrays:
        """The embedding of an H×W×3 RGB image."""

    def decode(
        self, embedding: Arrays, points: NDArray[np.float64], is_positive: NDArray[np.bool_]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """M×h×w mask logits that span the image, and M scores, for N×2 (x, y) `points` from 0 to 1."""


class SamModel:
    """A `RegionModel` from a Hub name or a local directory."""

    def __init__(self, source: str, hardware: Hardware) -> None:
        config_path, weights_path = (
            fetch_file(source, [name], _HINT) for name in ("config.json", "model.safetensors")
        )
        from transformers import Sam2Config, Sam2Model  # the import takes seconds

        try:
            # The published files describe the video model, of which the image model is a subset.
            settings = parse_json(read_text(config_path))
            network = Sam2Model(Sam2Config(**{key: settings[key] for key in _CONFIG_KEYS}))
        except (KeyError, TypeError, ValueError) as error:
            raise DgsegError(f"{config_path} does not describe SAM 2 ({error!r}). {_HINT}") from None
        names = network.state_dict().keys()
        tensors = {name: tensor for name, tensor in read_tensors(weights_path).items() if name in names}
        load_state_dict_strict(network, tensors, source, _HINT)
        self._network, self._hardware = network.to(hardware.device).eval(), hardware
        self._side = cast(int, network.prompt_encoder.input_image_size)
        positions = network.get_image_wide_positional_embeddings().detach()
        self._positions = positions.contiguous(memory_format=torch.channels_last)
        status = weights_path.stat()
        self.cache_key = compute_cache_key(weights_path.resolve(), status.st_size, status.st_mtime_ns)

    @torch.inference_mode()
    def embed(self, image: Pixels) -> Arrays:
        if min(image.shape[:2]) > 2 * self._side:  # avoids a floating-point copy of a large image
            image = np.asarray(cv2.resize(image, (self._side, self._side), interpolation=cv2.INTER_AREA))
        pixels = torch.tensor(image, device=self._hardware.device).permute(2, 0, 1)[None] / 255
        pixels = F.interpolate(pixels, (self._side, self._side), mode="bilinear", antialias=True)
        mean, std = (pixels.new_tensor(v).view(3, 1, 1) for v in (Normalisation().mean, Normalisation().std))
        with self._hardware.use_device(), self._hardware.autocast():
            levels = self._network.get_image_embeddings((pixels - mean) / std)
        return {
            str(index): level.permute(0, 2, 3, 1).half().cpu().numpy() for index, level in enumerate(levels)
        }

    @torch.inference_mode()
    def decode(
        self, embedding: Arrays, points: NDArray[np.float64], is_positive: NDArray[np.bool_]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        # `Sam2Model.forward` mixes memory formats, which makes it 1.5 times as slow on a CPU.
        device, decoder = self._hardware.device, self._network.mask_decoder
        fine, medium, coarse = (
            torch.from_numpy(embedding[key]).to(device).float().permute(0, 3, 1, 2)
            for key in sorted(embedding)
        )
        prompts, no_mask = self._network.prompt_encoder(
            torch.tensor(points * self._side - 0.5, dtype=torch.float32, device=device)[None, None],
            torch.tensor(is_positive, dtype=torch.int64, device=device)[None, None],
            input_boxes=None,
            input_masks=None,
        )
        outputs = [decoder.obj_score_token.weight, decoder.iou_token.weight, decoder.mask_tokens.weight]
        tokens, features = decoder.transformer(
            torch.cat([*outputs, prompts[0, 0]])[None, None], coarse + no_mask, self._positions, None
        )
        features = features[0].unflatten(1, coarse.shape[2:]).permute(0, 3, 1, 2)
        features = decoder.activation(
            decoder.upscale_layer_norm(decoder.upscale_conv1(features).add_(medium))
        )
        features = decoder.activation(decoder.upscale_conv2(features).add_(fine))
        _, score_token, *mask_tokens = tokens[0, 0]
        # The first mask is for unambiguous prompts. The others are the whole, a part and a subpart.
        heads = zip(decoder.output_hypernetworks_mlps, mask_tokens, strict=False)
        weights = torch.stack([head(token) for head, token in heads][1:])
        logits = torch.tensordot(weights, features[0], 1)
        return logits.cpu().numpy(), decoder.iou_prediction_head(score_token)[1:].cpu().numpy()
