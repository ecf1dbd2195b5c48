"""The checkpoint format. Nothing here knows about stores.

`tensors` is one safetensors file, `manifest` the versioned JSON, and `folder` the two together,
replaced atomically. `contents` is what a store puts in the manifest.
"""
