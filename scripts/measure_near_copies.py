"""How near-copies are grouped: in a data set with its splits removed, or in a number of synthetic pictures.

Of the synthetic ones, a fifth are smaller, lossier copies of others. Times are the process's CPU time.
"""

import argparse
import io
import time
from collections import Counter

import numpy as np
from PIL import Image

from modalign.datasets import load_pairs


def jpeg(picture: Image.Image, side: int, quality: int) -> bytes:
    buffer = io.BytesIO()
    picture.resize((side, side), Image.Resampling.BICUBIC).save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def synthetic(count: int) -> list[tuple[bytes, str]]:
    random, rows = np.random.default_rng(0), []
    for number in range(count * 4 // 5):
        picture = Image.fromarray(random.integers(0, 256, (6, 6, 3), "uint8"))
        rows.append((jpeg(picture, 48, 90), str(number)))
        if number % 4 == 0:
            rows.append((jpeg(picture, 30, 50), str(number)))
    return rows


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="A data set, or a number of pictures.")
data = parser.parse_args().data
source = synthetic(int(data)) if data.isdigit() else data

started = time.process_time()
pairs = load_pairs(source, split_column="none", skip_bad=True)
print(f"{pairs}: read, checked and carved in {time.process_time() - started:.1f} s")
sizes = Counter(item.groups for item in pairs.items if item.groups)
print(f"{sizes.total():,} items in {len(sizes):,} groups, the largest of {max(sizes.values(), default=0)}")
if data.isdigit():
    joined = Counter((item.groups, item.captions) for item in pairs.items if item.groups)
    found = sum(count == 2 for count in joined.values())
    print(f"{found:,} of {len(source) // 5:,} copies are with their original")
