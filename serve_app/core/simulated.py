"""The vocabulary that the simulated engine and its tokenizer share, so that neither needs a download.

Ids 0 to 255 are the bytes, then comes the end-of-sequence token, then one id for each word.
"""

CONTEXT_TOKENS = 4096
EOS_ID = 256
EOS_TEXT = "<|end|>"
FIRST_WORD_ID = 257
WORDS = tuple(
    " " + word
    for word in """
    basin bay brook canal creek current dam delta drift eddy falls flood flow flume ford gate
    gorge head inlet intake lake level lock marsh meadow mill mist outlet pier pipe pond pool
    power rain rapids reach reed ripple river rotor run shaft shore silt sluice source spill spray
    spring still stone stream surge tail tide torrent tunnel turbine valley valve water wave weir wheel
    """.split()  # noqa: SIM905
)
VOCAB_SIZE = FIRST_WORD_ID + len(WORDS)
SPEECH_VOCAB_SIZE = VOCAB_SIZE + 2048  # a speech model also has Whisper's control and timestamp tokens
TOKEN_BYTES = (*(bytes([byte]) for byte in range(256)), EOS_TEXT.encode(), *(word.encode() for word in WORDS))
