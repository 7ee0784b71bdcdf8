"""The toy models of the contract tests, as the kind of each layer's cache."""

BLOCK = 32
WINDOW = 2 * BLOCK

FAMILIES = {
    "full": ["full"] * 2,
    "mla": ["mla"] * 2,
    "fp8": ["fp8"] * 2,
    "window": ["window", "full"] * 2,
    "only windows": ["window"] * 2,
    "recurrent": ["state", "full"] * 2,
    "only recurrent": ["state"] * 2,
    # These are refused.
    "chunked": ["chunked", "full"],
    "int8": ["int8"] * 2,
}
