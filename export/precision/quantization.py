"""int8 scales, channel smoothing and weight rounding, and the noise that each adds."""

import numpy as np

from .calibration import ChannelStatistics
from .graph import Int8Format, Layer, Quantization, QuantizedWeights

# How much of an input channel's range moves into the weights: alpha in SmoothQuant (Xiao et al., 2023).
SMOOTHING_STRENGTHS = (0.3, 0.5, 0.7, 1.0)
# Rescaling channels costs a float multiplication, so it must reduce the noise variance by this factor.
MIN_RESCALING_GAIN = 1.5
# A channel that is nearly silent in calibration is not amplified past this fraction of the loudest.
MIN_CHANNEL_PEAK = 1e-4
# One channel's range is less certain than a whole tensor's.
CHANNEL_HEADROOM = 1.25
# Raises the peak of a channel that few calibration values came near, as in a rarely active ReLU.
PEAK_UNCERTAINTY = 8
EPSILON = 1e-30


def compute_quantization(
    statistics: ChannelStatistics,
    int8_format: Int8Format,
    factors: np.ndarray | None = None,
    bound: float = np.inf,
) -> Quantization:
    """Choose the encoding that covers a tensor's calibrated range.

    Args:
        statistics: The tensor's statistics.
        int8_format: The target's format.
        factors: One divisor for each channel, applied before rounding.
        bound: The magnitude at which the divided tensor is clipped.

    Returns:
        The encoding.
    """
    divisor = 1.0 if factors is None else factors / CHANNEL_HEADROOM
    minimum = max((statistics.minimum / divisor).min(), -bound)
    maximum = min((statistics.maximum / divisor).max(), bound)
    channel_factors = None if factors is None else statistics.broadcast(factors)
    if int8_format.symmetric_activations:
        scale = float(_round_scale(max(-minimum, maximum, 1e-9) / 127, int8_format))
        return Quantization(scale, 0, channel_factors)
    scale = float(_round_scale(max(maximum - minimum, 1e-9) / 255, int8_format))
    return Quantization(scale, round(-128 - minimum / scale), channel_factors)


def _round_scale(scale: np.ndarray | float, int8_format: Int8Format) -> np.ndarray:
    """Avoid subnormal scales, which fp16 hardware may read as zero."""
    dtype = int8_format.scale_dtype
    return np.maximum(scale, np.finfo(dtype).tiny).astype(dtype).astype(np.float32)


def _get_factors(quantization: Quantization | None, channel_count: int) -> np.ndarray:
    if quantization is None or quantization.channel_factors is None:
        return np.ones(channel_count, np.float32)
    return quantization.channel_factors.ravel()


def _normalize_factors(factors: np.ndarray) -> np.ndarray:
    """Return factors with a geometric mean of 1, which keeps tensors and weights in fp16's range."""
    return factors / np.exp(np.log(factors).mean())


def _clamp_peaks(peaks: np.ndarray) -> np.ndarray:
    return np.maximum(peaks, peaks.max() * MIN_CHANNEL_PEAK + EPSILON)


def _estimate_peaks(statistics: ChannelStatistics) -> np.ndarray:
    """Return the magnitude to expect of each channel on inputs other than the calibration's."""
    peaks, is_active = statistics.peak, statistics.mean_square > 0
    if not is_active.any():
        return np.ones_like(peaks)
    effective_counts = statistics.count * statistics.mean_square[is_active] / np.square(peaks[is_active])
    active_peaks = peaks[is_active] * (1 + PEAK_UNCERTAINTY / effective_counts)
    peaks = np.full_like(peaks, np.quantile(active_peaks, 0.25))
    peaks[is_active] = active_peaks
    return _clamp_peaks(peaks)


def choose_input_factors(
    layer: Layer, statistics: ChannelStatistics, int8_format: Int8Format
) -> np.ndarray | None:
    """Choose channel divisors that move outlier channels from a layer's input into its weights.

    Args:
        layer: The layer.
        statistics: Those of its input.
        int8_format: The target's format.

    Returns:
        One divisor for each input channel, or None if smoothing would gain too little.
    """
    filters = np.abs(layer.get_filters())
    filters = filters / (filters.max((1, 2), keepdims=True) + EPSILON)
    weight_peaks = filters.reshape(layer.groups, -1, *filters.shape[1:]).max((1, 3)).ravel()
    signal = estimate_output_power(layer, statistics) + EPSILON

    def estimate_relative_noise(factors: np.ndarray | None) -> float:
        quantization = compute_quantization(statistics, int8_format, factors)
        noise = estimate_input_noise(layer, statistics, quantization)
        noise += estimate_weight_noise(layer, statistics, int8_format.weight_limit, quantization)
        return float((noise / signal).mean())

    input_peaks = _estimate_peaks(statistics)
    candidates = [
        _normalize_factors(input_peaks**alpha / _clamp_peaks(weight_peaks) ** (1 - alpha))
        for alpha in SMOOTHING_STRENGTHS
    ]
    best = min(candidates, key=estimate_relative_noise)
    return (
        best if estimate_relative_noise(best) * MIN_RESCALING_GAIN < estimate_relative_noise(None) else None
    )


def choose_output_factors(statistics: ChannelStatistics) -> np.ndarray | None:
    """Choose channel divisors that give every channel of a layer's output the whole int8 range.

    Args:
        statistics: Those of the layer's output.

    Returns:
        One divisor for each output channel, or None if the channels' ranges are already similar.
    """
    peaks = _estimate_peaks(statistics)
    gain = np.square(statistics.peak.max() / peaks / CHANNEL_HEADROOM).mean()
    return _normalize_factors(peaks) if gain > MIN_RESCALING_GAIN else None


def quantize_weights(layer: Layer, int8_format: Int8Format) -> QuantizedWeights:
    """Return the int8 weights of a layer that computes in float, with one scale for each output channel."""
    filters = layer.get_filters()
    scales = _round_scale(np.abs(filters).max((1, 2)) / 127, int8_format)
    return QuantizedWeights(layer.restore_layout(_round_filters(filters, scales, 127)), scales, layer.bias)


def quantize_layer(
    layer: Layer,
    statistics: ChannelStatistics,
    int8_format: Int8Format,
    input_quantization: Quantization,
    output_quantization: Quantization | None,
) -> QuantizedWeights:
    """Quantize the weights of a layer that computes in int8.

    Args:
        layer: The layer.
        statistics: Those of its input.
        int8_format: The target's format.
        input_quantization: Its input's encoding.
        output_quantization: Its output's encoding, or None if it writes float.

    Returns:
        Weights with both encodings' channel factors folded in, and a bias corrected for their rounding.
    """
    filters = layer.get_filters()
    input_factors = _get_factors(input_quantization, len(statistics.mean))
    output_factors = _get_factors(output_quantization, len(filters))
    filters = filters * layer.expand_channels(input_factors) / output_factors[:, None, None]
    bias = None if layer.bias is None else layer.bias / output_factors
    scales = np.abs(filters).max((1, 2)) / int8_format.weight_limit
    if bias is not None:
        # The floor keeps the bias of a channel with near-zero weights within int32.
        scales = np.maximum(scales, np.abs(bias) / input_quantization.scale / 2**30)
    scales = _round_scale(np.maximum(scales, 1e-12), int8_format)
    values = _round_filters(filters, scales, int8_format.weight_limit)
    if bias is not None and not layer.is_transposed:
        # Rounding errors times the input's mean shift each output channel by a constant.
        rounding_errors = values * scales[:, None, None] - filters
        bias = bias - (rounding_errors * layer.expand_channels(statistics.mean / input_factors)).sum((1, 2))
    return QuantizedWeights(layer.restore_layout(values), scales, None if bias is None else bias.astype("f4"))


def _round_filters(filters: np.ndarray, scales: np.ndarray, limit: int) -> np.ndarray:
    return np.round(filters / scales[:, None, None]).clip(-limit, limit).astype(np.int8)


def _propagate_variance(layer: Layer, variances: np.ndarray) -> np.ndarray:
    """Return each output channel's variance, given independent input channels with these variances."""
    return (np.square(layer.get_filters()) * layer.expand_channels(variances)).sum((1, 2))


def estimate_output_power(layer: Layer, statistics: ChannelStatistics) -> np.ndarray:
    """Return the mean square of each output channel before the bias, from the input's `statistics`."""
    means = (layer.get_filters() * layer.expand_channels(statistics.mean)).sum((1, 2))
    variances = (statistics.mean_square - np.square(statistics.mean)).clip(0)
    return _propagate_variance(layer, variances) + np.square(means)


def compute_rounding_noise(quantization: Quantization, channel_count: int) -> np.ndarray:
    """Return the variance that `quantization` adds to each channel of its tensor."""
    return np.square(quantization.scale * _get_factors(quantization, channel_count).astype(float)) / 12


def estimate_input_noise(
    layer: Layer, statistics: ChannelStatistics, quantization: Quantization, clipping_error: float = 0.0
) -> np.ndarray:
    """Return the variance that encoding the input with `quantization` adds to each output channel."""
    variances = compute_rounding_noise(quantization, len(statistics.mean))
    variances += clipping_error * np.square(_get_factors(quantization, len(variances)))
    # A channel that rounds to zero loses no more than its own power.
    return _propagate_variance(layer, np.minimum(variances, statistics.mean_square))


def estimate_weight_noise(
    layer: Layer, statistics: ChannelStatistics, limit: int, quantization: Quantization | None = None
) -> np.ndarray:
    """Return the variance that rounding the weights to ±`limit` adds to each output channel."""
    factors = _get_factors(quantization, len(statistics.mean))
    filters = layer.get_filters() * layer.expand_channels(factors)
    steps = np.abs(filters).max((1, 2), keepdims=True) / limit
    variances = np.minimum(np.square(steps) / 12, np.square(filters))
    return (variances * layer.expand_channels(statistics.mean_square / np.square(factors))).sum((1, 2))
