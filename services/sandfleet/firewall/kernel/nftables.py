"""libnftables."""

import ctypes

LIBRARY = "libnftables.so.1"
MAX_ERROR_LENGTH = 300


class NftablesError(Exception):
    pass


class Nftables:
    """It keeps one netlink socket open for good, and a table with `flags owner` lasts as long as that."""

    def __init__(self, *, dry_run: bool = False) -> None:
        try:
            self._library = library = ctypes.CDLL(LIBRARY)
        except OSError as error:
            raise NftablesError(f"cannot load libnftables: {error}") from None
        library.nft_ctx_new.restype = ctypes.c_void_p
        library.nft_ctx_get_output_buffer.restype = ctypes.c_char_p
        library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
        self._context = ctypes.c_void_p(library.nft_ctx_new(0))
        library.nft_ctx_set_dry_run(self._context, dry_run)
        library.nft_ctx_buffer_output(self._context)
        library.nft_ctx_buffer_error(self._context)

    def run(self, script: str) -> str:
        """All of it takes effect at one instant, or none of it does."""
        failed = self._library.nft_run_cmd_from_buffer(self._context, script.encode())
        output: bytes = self._library.nft_ctx_get_output_buffer(self._context)
        errors: bytes = self._library.nft_ctx_get_error_buffer(self._context)
        if failed:
            lines = [line.strip() for line in errors.decode(errors="replace").splitlines()[:2]]
            raise NftablesError(f"nftables refused the rules: {' '.join(lines)[:MAX_ERROR_LENGTH]}")
        return output.decode()
