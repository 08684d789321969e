"""The table that lives in this process. Beside the kernels, only this folder sees its inside.

Other folders hold a `table.LocalTable`, and serve several at once through `LocalTable.group`.
"""
