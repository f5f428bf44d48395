"""The programs that run cells: a bridge for each kind of kernel, and the kernels that are our own.

The sandbox's Python runs some of them, and it need not have Sandfleet. So they import nothing of it, and
import each other by relative names.
"""
