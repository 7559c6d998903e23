// The pointwise operations, one line each. OPERATION(a, b, c, d) stands for the chosen one.

#define op_relu(a, b, c, d) maximum(a, 0)
#define op_leaky_relu(a, b, c, d) (a < 0 ? R(a * b) : a)
#define op_tanh(a, b, c, d) R(tanh(a))
#define op_mul(a, b, c, d) R(a * b)
#define op_mul_add(a, b, c, d) R(a * b + c)
