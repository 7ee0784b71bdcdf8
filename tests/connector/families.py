"""The toy models of the contract tests, as the kind of each layer's cache."""

BLOCK = 32
WINDOW = 2 * BLOCK

FAMILIES = {
    "full": ["full"] * 2,
    "mla": ["mla"] * 2,
    "fp8": ["fp8"] * 2,
    "sparse": ["indexer", "mla"] * 2,
    "window": ["window", "full"] * 2,
    "only windows": ["window"] * 2,
    "chunked": ["chunked", "full"] * 2,
    "recurrent": ["state", "full"] * 2,
    "only recurrent": ["state"] * 2,
    "ring": ["ring", "full"] * 2,
    "recurrent and ring": ["state", "ring", "full"],
    # These are refused.
    "sinks": ["sinks"] * 2,
    "int8": ["int8"] * 2,
}
