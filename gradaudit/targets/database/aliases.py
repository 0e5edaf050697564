"""The databases that have a short name."""

BUILT_IN = "opinfos"
ALIASES = {BUILT_IN: "opinfos:op_db", "torch": "torch.testing._internal.common_methods_invocations:op_db"}
