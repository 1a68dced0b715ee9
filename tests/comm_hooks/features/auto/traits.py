from ...traits import Traits


TRAITS = {"auto": Traits(pin={"pin": "int4"})}
