"""Which aten ops round, and how. Each is listed by the name that `Call.name` gives it."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Besides the views: ops that compute no value.
PASSIVE = _names("""
    _local_scalar_dense _unsafe_view broadcast_in_dim collapse_view empty empty_like empty_strided
    is_same_size new_empty new_empty_strided split_dim unsafe_chunk unsafe_split
    unsafe_split_with_sizes view_of
""")

# Every result is one of the inputs or a whole number, so there is nothing to round.
EXACT = _names("""
    _conj_physical _pack_padded_sequence complex conj_physical
    _to_copy _unsafe_index abs adaptive_max_pool2d adaptive_max_pool3d all amax amin aminmax any
    argmax argmin bernoulli cat ceil clamp clamp_max clamp_min clone constant_pad_nd
    convert_element_type copy copysign cummax cummin diag_embed diagonal_backward embedding eq equal
    eye fill flip floor fmax fmin full full_like gather ge gt hardtanh hardtanh_backward histc
    im2col index index_copy index_fill index_select isinf isnan kthvalue le lt masked_fill
    masked_scatter masked_select max max_pool2d_with_indices max_pool3d_with_indices max_unpool2d
    maximum median min minimum nan_to_num ne neg new_full new_ones new_zeros nonzero ones ones_like
    pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d relu repeat
    replication_pad1d replication_pad2d replication_pad3d roll round scalar_tensor scatter
    select_backward select_scatter sgn sign slice_backward slice_scatter sort stack take threshold
    threshold_backward topk tril triu trunc upsample_nearest1d upsample_nearest2d upsample_nearest3d
    where zero zeros zeros_like
""")

# They pick from their first argument, which need not be widened as a whole.
LOOKUPS = _names("embedding gather index index_select")

# Sums, and sums divided by their length.
SUMS = _names("cumsum nansum sum")
MEANS = _names("_adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool2d avg_pool3d mean")

# Kernels that add up inside, in ways that a budget knows the error of.
FOURIER = _names("_fft_c2c _fft_c2r _fft_r2c")
DISTANCES = _names("_cdist_backward _cdist_forward _pdist_backward _pdist_forward")

# Kernels that work out positions inside, and read or write between elements.
SAMPLERS = _names("""
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa grid_sampler_2d grid_sampler_3d
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_trilinear3d
""")
SAMPLERS_BACKWARD = frozenset(f"{name}_backward" for name in SAMPLERS)
POSITIONING = SAMPLERS | SAMPLERS_BACKWARD | {"affine_grid_generator"}

# Their results after the first are statistics for the backward pass, which devices keep in fp32.
NORMS = _names("""
    _fused_rms_norm _native_batch_norm_legit _native_batch_norm_legit_no_training native_batch_norm
    native_group_norm native_layer_norm
""")

# A device runs each of these as one wide kernel, but a port may write it out step by step.
COMPOUND = NORMS | _names("""
    _euclidean_dist
    _fused_rms_norm_backward _log_softmax _log_softmax_backward_data _masked_softmax _safe_softmax
    _softmax _softmax_backward_data _weight_norm_interface addcdiv addcmul binary_cross_entropy
    binary_cross_entropy_backward binary_cross_entropy_with_logits elu elu_backward gelu
    gelu_backward glu glu_backward hardsigmoid hardswish hardswish_backward huber_loss
    huber_loss_backward lerp log_sigmoid_backward log_sigmoid_forward logsumexp mish mish_backward
    mse_loss mse_loss_backward native_batch_norm_backward native_group_norm_backward
    native_layer_norm_backward nll_loss2d_forward nll_loss_forward sigmoid_backward silu
    silu_backward smooth_l1_loss smooth_l1_loss_backward softplus softplus_backward std std_mean
    tanh_backward var var_mean
""")

# They add, multiply or select, as their `reduce` argument says.
REDUCERS = _names("index_reduce scatter_reduce segment_reduce")

# They sum powers or select, as their order says.
P_NORMS = _names("_cdist_forward _pdist_forward dist linalg_vector_norm norm")

# Other kernels that combine many values into each result, in an order of their own.
GATHERING = REDUCERS | _names("""
    _embedding_bag _embedding_bag_backward _embedding_bag_forward_only _index_put_impl
    _unsafe_index_put col2im cumprod embedding_dense_backward index_add index_put linalg_vector_norm
    norm prod scatter_add unfold_backward
""")

# Besides the pointwise ops and reductions that torch tags: kernels that round once, on output.
KERNELS = GATHERING | _names("""
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward _prelu_kernel _prelu_kernel_backward
    _transform_bias_rescale_qkv _weight_norm_interface_backward adaptive_max_pool2d_backward add
    addr arange avg_pool2d_backward avg_pool3d_backward div
    fake_quantize_per_channel_affine_cachemask fake_quantize_per_tensor_affine_cachemask
    floor_divide hardsigmoid_backward leaky_relu leaky_relu_backward linspace
    max_pool2d_with_indices_backward max_pool3d_with_indices_backward mul native_dropout
    native_dropout_backward nll_loss2d_backward nll_loss_backward normal rand rand_like randn
    randn_like reflection_pad1d_backward reflection_pad2d_backward replication_pad1d_backward
    replication_pad2d_backward sqrt sub uniform upsample_nearest1d_backward
    upsample_nearest2d_backward
""")

# Random ops whose numbers depend on the dtype.
DRAWS = _names("""
    cauchy exponential geometric log_normal multinomial normal poisson rand rand_like randn
    randn_like uniform
""")

# Libraries approximate these, to within a few units in the last place of float32.
APPROXIMATED = _names("""
    acos asin atan atan2 cos cosh erf erfc exp exp2 expm1 log log10 log1p log2 pow rsqrt sigmoid
    sin sinh tan tanh
""")

# Native kernels that only call other ops, which the mode can follow into.
WRAPPERS = _names("_native_multi_head_attention _transformer_encoder_layer_fwd")
