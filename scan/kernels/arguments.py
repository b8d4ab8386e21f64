"""The block of 8-byte fields through which a binding passes one validated call to a kernel."""

from .emitter import INT64, POINTER, Value
from .schema import Signature


def list_fields(signature: Signature) -> tuple[str, ...]:
    return (*signature.inputs, *signature.outputs, *signature.size_names, *signature.attributes)


class Arguments:
    """Reads a field as an attribute. An absent tensor is a null pointer."""

    def __init__(self, signature: Signature, address: Value) -> None:
        self.address, self.emitter = address, address.emitter
        self._fields, self._tensor_names = list_fields(signature), {*signature.inputs, *signature.outputs}

    def __getattr__(self, name: str) -> Value:
        return self._get_field_address(name).load(POINTER if name in self._tensor_names else INT64)

    def set_field(self, name: str, value: Value) -> None:
        self._get_field_address(name).store(value)

    def _get_field_address(self, name: str) -> Value:
        return self.emitter.index(self.address, self._fields.index(name), INT64)
