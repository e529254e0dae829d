"""A converted or quantised checkpoint, held against its source. It needs no inputs and no torch.

`audit.audit_weights` is the way in. It reads both sides (`sources`), finds where the candidate
holds each of the reference's weights (`places`), holds each to the step of its own format
(`tally`), and explains those that fail (`causes`).
"""
