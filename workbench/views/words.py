"""The words that a table or a picture uses, for a reader who has not met them."""

WORDS = {
    "pack": "how many channels sit side by side in memory, to be loaded as one vector",
    "lane": "a channel's place within its pack: at pack 8, channels 7, 15, 23, ... are lane 7",
    "fp32": "float32 throughout",
    "fp16p": "packed tensors are stored as float16, the others as float32; arithmetic is float32",
    "fp16s": "every tensor is stored as float16; arithmetic is float32",
    "fp16a": "storage and arithmetic are both float16",
    "bf16s": "every tensor is stored as bfloat16; arithmetic is float32",
    "budget": "the error that rounding normally costs an element, derived from the reference",
    "limit": "the error that no correct kernel exceeds",
}


def words_text() -> str:
    return "\n".join(f"{word:7} {meaning}" for word, meaning in WORDS.items())
