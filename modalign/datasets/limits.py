"""The largest input that is accepted. Past a limit, the refusal comes before any large allocation."""

MAX_PIXELS = 175_000_000  # Just under the size at which Pillow itself refuses.
MAX_PHOTO_PIXELS = 260_000_000  # JPEG and HEIC, which phones save at 200 megapixels.
MAX_CLIP_SECONDS = 3_600
MAX_CLIP_FRAMES = MAX_CLIP_SECONDS * 96_000  # Bounds memory at rates above 96 kHz.
MAX_SAMPLE_RATE = 768_000
MAX_ARRAY_CHANNELS = 8  # With more, an array of samples may be a batch of clips.
MAX_CAPTION_CHARACTERS = 100_000
MAX_JSON_DEPTH = 100
MAX_UNZIPPED_BYTES = 2**32  # One gzipped caption file.
MAX_MEMBER_BYTES = 2**30  # One picture or sound in a shard.
MAX_TEXT_MEMBER_BYTES = 2**24  # One caption or JSON record in a shard, or beside its picture.
