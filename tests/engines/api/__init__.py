"""A package, so that its fixtures stop their engines before other tests start theirs."""
