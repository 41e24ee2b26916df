"""Many inputs' tokens in one table, and batches drawn from it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from modalign.encoders import Tokens

UPLOAD_BYTES = 2**26


@dataclass(frozen=True)
class Features:
    """Entry i is the rows `starts[i]` to `starts[i] + lengths[i]` of `table`, which may be on disk."""

    table: Tensor
    starts: Tensor
    lengths: Tensor

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def bytes(self) -> int:
        return int(self.lengths.sum()) * self.table[:1].nbytes

    def subset(self, entries: Tensor) -> "Features":
        return Features(self.table, self.starts[entries], self.lengths[entries])

    def take(self, entries: Tensor, device: torch.device) -> Tokens:
        """A batch on `device`, in the stored dtype. Padding repeats an entry's last row."""
        lengths = self.lengths[entries, None]
        places = torch.arange(int(lengths.max()))
        rows = (self.starts[entries, None] + torch.minimum(places, lengths - 1)).flatten()
        # Pinned, the copy to the GPU runs while the next part of the batch is gathered.
        values = torch.empty(
            (len(rows), *self.table.shape[1:]),
            dtype=self.table.dtype,
            device=self.table.device,
            pin_memory=self.table.is_cpu and device.type == "cuda",
        )
        torch.index_select(self.table, 0, rows.to(self.table.device, non_blocking=True), out=values)
        values = values.to(device, non_blocking=True).unflatten(0, (len(lengths), -1))
        return Tokens(values, (places < lengths).to(device, non_blocking=True))

    def resident_on(self, device: torch.device) -> "Features":
        """A copy on the GPU, if that leaves most of its free memory to training."""
        if device.type != "cuda" or not self.table.is_cpu or not len(self):
            return self
        if self.bytes > torch.cuda.mem_get_info(device)[0] / 4:
            return self
        starts = self.lengths.cumsum(0) - self.lengths
        rows = (self.starts - starts).repeat_interleave(self.lengths) + torch.arange(int(self.lengths.sum()))
        parts = rows.split(max(UPLOAD_BYTES // self.table[:1].nbytes, 1))
        return Features(torch.cat([self.table[part].to(device) for part in parts]), starts, self.lengths)
