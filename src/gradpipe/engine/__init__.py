"""The table that lives in this process. Beside the kernels, only this folder sees its inside."""
