"""`client.methods`: a server's `methods=`, reached as they are on the model."""

from typing import Any

from .awaitable import AsyncCaller, Pending


class Methods:
    """The model or a part of it: an attribute for each served method, and for each part with one.

    Calling the model itself makes the plain call.
    """

    def __init__(self, client: Any, names: tuple[str, ...], path: str = "") -> None:
        """`names` are all that the server has, and `path` is the dotted name of this part."""
        self.__client, self.__names, self.__path = client, names, path
        prefix = f"{path}." if path else ""
        below = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
        for member in dict.fromkeys(name.partition(".")[0] for name in below):
            kind = client._remote_method if prefix + member in names else Methods
            vars(self)[member] = kind(client, names, prefix + member)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.__path:
            raise TypeError(self.__not_served(self.__path))
        return self.__client._call(0, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        path = f"{self.__path}.{name}" if self.__path else name
        raise AttributeError(self.__not_served(path), name=name, obj=self)

    def __getitem__(self, key: int | str) -> Any:
        """For the members of a list or a dict: `methods.layers[0].forward`."""
        if str(key) not in vars(self):
            kind = IndexError if isinstance(key, int) else KeyError
            raise kind(self.__not_served(f"{self.__path}.{key}".removeprefix(".")))
        return vars(self)[str(key)]

    def __not_served(self, path: str) -> str:
        return f"the server has no method {path!r}: its methods= are {list(self.__names)}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__client, self.__names, self.__path)

    def __repr__(self) -> str:
        if self.__path in self.__names:
            return f"<method {self.__path!r} of {self.__client!r}>"
        below = [name for name in self.__names if name.startswith(self.__path)]
        return f"<methods {below} of {self.__client!r}>"


class RemoteMethod(Methods, AsyncCaller):
    """One of a server's `methods=`. It is called as a client is."""

    def __init__(self, client: Any, names: tuple[str, ...], path: str) -> None:
        super().__init__(client, names, path)
        self._client, self._number = client, 1 + names.index(path)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._client._call(self._number, args, kwargs)

    def submit(self, /, *args: Any, **kwargs: Any) -> Pending:
        """As `Client.submit`."""
        pending: Pending = self._client._submit(Pending, self._number, args, kwargs)
        return pending
