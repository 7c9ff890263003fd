"""Operations on quantized arrays: shapes, errors, gradients, batching and sharding."""
