"""Research layers that have the upstream attributes and, like upstream, materialize all scores.

They represent the copies in users' projects. The tests compare them with upstream's stored results.
"""

import torch
from torch import Tensor, nn

from axattn.models import AxialResNet
from axattn.models.axial_resnet import AxialBlock


class DeepLabAttention(nn.Module):
    """Axial-DeepLab's layer. It attends along the rows if `width` is True, else along the columns.

    `variant` selects Medical Transformer's layers: "gated" or "no position".
    """

    flatten_index: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        groups: int,
        kernel_size: int,
        stride: int,
        width: bool,
        variant: str = "",
    ) -> None:
        super().__init__()
        self.groups, self.kernel_size, self.stride, self.width = groups, kernel_size, stride, width
        self.variant, has_position = variant, variant != "no position"
        self.qkv_transform = nn.Conv1d(in_channels, 2 * out_channels, 1, bias=False)
        self.bn_qkv = nn.BatchNorm1d(2 * out_channels)
        self.bn_output = nn.BatchNorm1d((2 if has_position else 1) * out_channels)
        self.bn_similarity = nn.BatchNorm2d((3 if has_position else 1) * groups)
        self.pooling = nn.AvgPool2d(stride)
        if has_position:
            table_shape = 2 * out_channels // groups, 2 * kernel_size - 1
            self.relative = nn.Parameter(torch.randn(table_shape))
            offsets = torch.arange(kernel_size)[:, None] - torch.arange(kernel_size)
            self.register_buffer("flatten_index", (offsets + kernel_size - 1).flatten())
        for gate in ("f_qr", "f_kr", "f_sve", "f_sv") if variant == "gated" else ():
            self.register_parameter(gate, nn.Parameter(torch.tensor(0.1)))

    def _apply_gate(self, name: str, term: Tensor) -> Tensor:
        return term * getattr(self, name) if self.variant == "gated" else term

    def forward(self, x: Tensor) -> Tensor:
        other_dim = 2 if self.width else 3
        qkv = self.bn_qkv(self.qkv_transform(x.movedim(other_dim, 1).flatten(0, 1)))
        head_dim_qk, seqlen = qkv.shape[1] // (4 * self.groups), qkv.shape[2]
        head_dims = [head_dim_qk, head_dim_qk, 2 * head_dim_qk]
        q, k, v = qkv.unflatten(1, (self.groups, -1)).split(head_dims, 2)
        score_terms = [q.mT @ k]
        if self.variant != "no position":
            embeddings = self.relative.index_select(1, self.flatten_index).view(-1, seqlen, seqlen)
            rel_q, rel_k, rel_v = embeddings.split(head_dims)
            score_terms.append(self._apply_gate("f_qr", torch.einsum("ngci,cij->ngij", q, rel_q)))
            score_terms.append(self._apply_gate("f_kr", torch.einsum("ngcj,cji->ngij", k, rel_k)))
        p = (
            self.bn_similarity(torch.cat(score_terms, 1))
            .unflatten(1, (len(score_terms), -1))
            .sum(1)
            .softmax(-1)
        )
        outputs = [self._apply_gate("f_sv", v @ p.mT)]
        if self.variant != "no position":
            outputs.append(self._apply_gate("f_sve", torch.einsum("ngij,cij->ngci", p, rel_v)))
        y = self.bn_output(torch.stack(outputs, 3).flatten(1, 3)).unflatten(1, (-1, len(outputs)))
        y = y.sum(2).unflatten(0, (len(x), -1)).movedim(1, other_dim)
        return self.pooling(y) if self.stride > 1 else y


class CrissCross(nn.Module):
    """CCNet's criss-cross attention layer."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.query_conv, self.key_conv = nn.Conv2d(dim, dim // 8, 1), nn.Conv2d(dim, dim // 8, 1)
        self.value_conv, self.gamma = nn.Conv2d(dim, dim, 1), nn.Parameter(torch.ones(1))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.query_conv(x), self.key_conv(x), self.value_conv(x)
        is_diagonal = torch.eye(x.shape[2], dtype=torch.bool, device=x.device)[:, None]
        column_scores = torch.einsum("bcix,bcjx->bixj", q, k).masked_fill(is_diagonal, -torch.inf)
        p = torch.cat([column_scores, torch.einsum("bcyi,bcyj->byij", q, k)], -1).softmax(-1)
        column_p, row_p = p.split(list(x.shape[2:]), -1)
        column_out = torch.einsum("bixj,bcjx->bcix", column_p, v)
        return x + self.gamma * (column_out + torch.einsum("byij,bcyj->bcyi", row_p, v))


class Block(nn.Module):
    """Axial-DeepLab's residual block. It reuses the convolutions and norms of `source`."""

    def __init__(self, source: AxialBlock) -> None:
        super().__init__()
        channels, seqlen = source.conv_up.in_channels, source.hight_block.max_distance + 1
        for name, child in source.named_children():
            if name.endswith("_block"):
                is_width_block = name == "width_block"
                stride = source.stride if is_width_block else 1
                child = DeepLabAttention(channels, channels, 8, seqlen, stride, is_width_block)
            self.add_module(name, child)
        if source.downsample is not None:
            source.downsample[0].stride = source.stride, source.stride

    def forward(self, x: Tensor) -> Tensor:
        children = dict(self.named_children())
        y = children["bn1"](children["conv_down"](x)).relu_()
        y = children["width_block"](children["hight_block"](y)).relu_()
        y = children["bn2"](children["conv_up"](y))
        return y.add_(children["downsample"](x) if "downsample" in children else x).relu_()


def convert_to_upstream(source: AxialResNet) -> nn.Module:
    """Rebuilds `source` from these layers, for 224 x 224 images. It reuses its submodules."""
    assert source.fc is not None
    blocks = []
    for source_block in [module for module in source.modules() if isinstance(module, AxialBlock)]:
        blocks.append(block := Block(source_block))
        block.load_state_dict(dict(block.named_buffers()) | source_block.state_dict())
    stem = source.conv1, source.bn1, nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), source.fc)
