"""ECDSA on P-256 with SHA-256, signatures as raw r||s. Apart from `keys`, since it is slow to import."""

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

_CURVE = ec.SECP256R1()
_ECDSA = ec.ECDSA(hashes.SHA256())


def load(point: bytes) -> ec.EllipticCurvePublicKey:
    return ec.EllipticCurvePublicKey.from_encoded_point(_CURVE, point)


def _private(seed: bytes) -> ec.EllipticCurvePrivateKey:
    return ec.derive_private_key(int.from_bytes(seed), _CURVE)


def public_point(seed: bytes) -> bytes:
    public = _private(seed).public_key()
    return public.public_bytes(serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint)


def sign(seed: bytes, message: bytes) -> bytes:
    r, s = utils.decode_dss_signature(_private(seed).sign(message, _ECDSA))
    return r.to_bytes(32) + s.to_bytes(32)


def verifies(point: bytes, message: bytes, signature: bytes) -> bool:
    # A high s is accepted, because other signers produce them. Nothing here is keyed by signature bytes.
    encoded = utils.encode_dss_signature(int.from_bytes(signature[:32]), int.from_bytes(signature[32:]))
    try:
        load(point).verify(encoded, message, _ECDSA)
    except InvalidSignature:
        return False
    return True
