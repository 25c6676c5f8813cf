"""Reading infos from where workers left them: in the table's rows, or in their replies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecenv.data import infos
from vecenv.data.buffers import Bank
from vecenv.data.infos import INFO_DATA, INFO_KIND, Packed

_MOST_PLANS = 64


class RowInfos:
    def __init__(self, count: int) -> None:
        self.signatures: dict[int, bytes] = {}  # by the number that stands for one in a row
        self._everyone = np.ones(count, bool)
        self._nobody = bytes(8 * count)
        self._plans: dict[tuple[int, bytes], infos.Columns] = {}  # by a bank's id and its kinds

    def of(self, bank: Bank, env: int, sent: Packed | None) -> Packed | None:
        """One env's info, given what came for it in a reply."""
        if sent is not None or INFO_KIND not in bank or not (kind := bank[INFO_KIND].item(env)):
            return sent
        signature = self.signatures[kind]
        return signature, bank[INFO_DATA][env, : len(infos.record_of(signature).keys)].tobytes()

    def batch(self, bank: Bank, env_ids: Sequence[int] | None, sent: Mapping[int, Packed]) -> dict[Any, Any]:
        """These envs' infos, or every env's, in Gymnasium's format."""
        if not sent:
            kinds = bank[INFO_KIND].tobytes()
            if kinds == self._nobody:
                return {}
            if env_ids is None and (plan := self._plans.get((id(bank), kinds)) or self._plan(bank, kinds)):
                return infos.from_columns(plan, self._everyone)
        envs = range(len(self._everyone)) if env_ids is None else env_ids
        return infos.batch([self.of(bank, env, sent.get(env)) for env in envs])

    def _plan(self, bank: Bank, kinds: bytes) -> infos.Columns | None:
        """Where each key's values lie, if all envs have the same keys and types."""
        count = len(self._everyone)
        if kinds != kinds[:8] * count:
            return None
        record = infos.record_of(self.signatures[bank[INFO_KIND].item(0)])
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        plan = self._plans[id(bank), kinds] = record.columns(bank[INFO_DATA])
        return plan

    def forget_table(self) -> None:
        self._plans.clear()
