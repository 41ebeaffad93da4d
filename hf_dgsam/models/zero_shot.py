"""`head_init: zero_shot`: a head made of the class names, through the text tower of CLIP or SigLIP."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..errors import UsageError, require

SUITABLE = "openai/clip-vit-base-patch16 or google/siglip2-base-patch16-224"


@dataclass(frozen=True)
class ZeroShotHead:
    directions: Tensor
    """For each class, the scaled text embedding, taken back through the image tower's projection."""
    projection: Tensor

    def weight(self, features: Tensor) -> Tensor:
        """A linear layer cannot divide by each image's norm, so it divides by their mean. The top class is the same."""
        return self.directions / (features @ self.projection.T).norm(dim=1).mean()


def refusal(model: object) -> UsageError:
    return UsageError(
        "head_init=zero_shot needs classes of images, and the id or folder of a whole CLIP or SigLIP model with its "
        f"text tower, such as {SUITABLE}. With {model} it cannot work; try head_init=probe."
    )


@torch.no_grad()
def head_from_names(
    whole: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, classes: list[str], prompt: str
) -> ZeroShotHead:
    require(
        all(any(map(str.isalpha, name)) for name in classes),
        "head_init=zero_shot needs classes that are named in words.",
    )
    texts = [prompt.replace("{}", name.replace("_", " ")) for name in classes]
    # SigLIP reads its last position, and was trained on lower-case text padded to full length, with no mask.
    is_siglip, longest = whole.config.model_type == "siglip", whole.config.text_config.max_position_embeddings
    tokens = tokenizer(
        [text.lower() for text in texts], padding="max_length", max_length=longest, truncation=True, return_tensors="pt"
    )
    mask = None if is_siglip else tokens["attention_mask"]
    embedded = whole.text_model(tokens["input_ids"], attention_mask=mask).pooler_output
    embedded = functional.normalize(embedded if is_siglip else whole.text_projection(embedded), dim=1)
    projection = torch.eye(embedded.shape[1]) if is_siglip else whole.visual_projection.weight.detach()
    return ZeroShotHead(whole.logit_scale.exp() * embedded @ projection, projection)
