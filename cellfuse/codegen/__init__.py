"""From the tensor IR to kernels, and from kernels to CUDA source or LLVM IR."""
