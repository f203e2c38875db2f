"""Finding a model's units by running it, with no table of architectures.

A unit is a set of layers that read one input (its consumers), and the layer that makes that input
(its producer), if smoothing factors can be folded into that.

`units` is the entry point. It runs a `shadow` of the model under a `trace`, tests the `folds` that
the trace suggests, and has `unit_names` put the result in the checkpoint's names. `shifts` finds
which of the units' inputs can be shifted as well.
"""
