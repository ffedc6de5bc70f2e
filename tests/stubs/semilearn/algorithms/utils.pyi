from typing import Any

class SSL_Argument:
    name: str
    type: Any
    default: object
    def __init__(self, name: str, type: Any, default: object) -> None: ...

def str2bool(value: str) -> bool: ...
