"""Transformer layers shared by BEATs, EAT and Dasheng."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

from edge_asd_export.teachers.encoder import Encoder


class Attention(nn.Module):
    def __init__(self, width: int, head_count: int, bias: bool = True) -> None:
        super().__init__()
        if head_count < 1 or width % head_count:
            raise ValueError(f"a width of {width} is not divisible into {head_count} heads")
        self.head_count, self.head_width = head_count, width // head_count
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias) for _ in range(4))

    def split_heads(self, tokens: Tensor) -> Tensor:
        """(batch, tokens, width) -> (batch, heads, tokens, head_width)"""
        return tokens.reshape(-1, int(tokens.shape[1]), self.head_count, self.head_width).transpose(1, 2)

    def compute_logit_bias(self, position_bias: Tensor | None, query: Tensor) -> Tensor | None:
        """Return the term that is added to the attention logits."""
        return position_bias

    def forward(self, tokens: Tensor, context: Tensor, position_bias: Tensor | None = None) -> Tensor:
        query = self.split_heads(self.query(tokens))
        key, value = self.split_heads(self.key(context)), self.split_heads(self.value(context))
        logit_bias = self.compute_logit_bias(position_bias, query)
        output = functional.scaled_dot_product_attention(query, key, value, logit_bias)
        return self.out(output.transpose(1, 2).flatten(2))


class TransformerBlock(nn.Module):
    """Self-attention, then a feed-forward network. `norm_first` selects pre-norm instead of post-norm."""

    def __init__(
        self,
        attention: Attention,
        hidden_width: int,
        eps: float,
        norm_first: bool,
        residual_gain: float = 1.0,
    ) -> None:
        super().__init__()
        width = attention.out.out_features
        self.attention, self.norm_first, self.residual_gain = attention, norm_first, residual_gain
        self.attention_norm, self.feed_norm = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.widen, self.narrow = nn.Linear(width, hidden_width), nn.Linear(hidden_width, width)

    def _apply_residual(self, tokens: Tensor, branch: Callable[[Tensor], Tensor], norm: nn.Module) -> Tensor:
        if self.norm_first:
            return tokens + branch(norm(tokens))
        return norm(self.residual_gain * tokens + branch(tokens))

    def forward(self, tokens: Tensor, position_bias: Tensor | None = None) -> Tensor:
        tokens = self._apply_residual(
            tokens, lambda x: self.attention(x, x, position_bias), self.attention_norm
        )
        return self._apply_residual(
            tokens, lambda x: self.narrow(functional.gelu(self.widen(x))), self.feed_norm
        )


class Transformer(Encoder):
    """An encoder that exposes its blocks, so that other layers can be inserted between them."""

    front: nn.Conv2d
    """The patch embedding. Its name keeps it in FP32, which preserves the input's dynamic range."""
    blocks: nn.ModuleList
    final_norm: nn.Module

    def embed_patches(self, frames: Tensor) -> Tensor:
        """Map natural-log mel power (batch, frames, mels) to block 0's input (batch, tokens, width)."""
        raise NotImplementedError

    def compute_position_bias(self, token_count: int) -> Tensor | None:
        """Return the (heads, tokens, tokens) bias that every block adds to its attention logits."""
        return None

    def encode_tokens(self, *features: Tensor) -> Tensor:
        tokens = self.embed_patches(*features)
        position_bias = self.compute_position_bias(int(tokens.shape[1]))
        for block in self.blocks:
            tokens = block(tokens, position_bias)
        return self.final_norm(tokens)
