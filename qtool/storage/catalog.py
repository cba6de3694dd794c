"""The kinds of source that are not plain float checkpoints."""

from typing import TYPE_CHECKING

from qtool.common.registry import Registry

if TYPE_CHECKING:
    from qtool.storage.decoder import Decoder

DECODERS: "Registry[type[Decoder]]" = Registry({"fp8": "qtool.storage.fp8:Fp8Decoder"})
