"""What the kernels run on: LLVM intrinsics, threads, memory and the compiler's cache."""
