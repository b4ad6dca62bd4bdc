"""AlphaZero-style self-play on tic-tac-toe, in which the games' calls of the network are batched.

    python examples/self_play.py --rounds 12

The search is an ordinary recursive function that calls the network on one position at a time. Only
two lines of `main` use shm_ring. With `share_memory()` and `multiprocessing.Pool` in their place,
the program is the same, but every call runs alone.
"""

import argparse
import functools
import math
import random
import time

import numpy as np
import torch
from torch import nn

import shm_ring

# A board holds 1 for the player who is to move, -1 for the other, and 0 for a free square.
Board = tuple[int, ...]
Example = tuple[Board, list[float], float]  # with the search's policy, and the game's outcome

EMPTY: Board = (0,) * 9
LINES = (0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)
GRID = np.arange(9).reshape(3, 3)
SYMMETRIES = np.array([np.rot90(grid, n).ravel() for grid in (GRID, GRID.T) for n in range(4)])


def free_squares(board: Board) -> list[int]:
    return [square for square in range(9) if not board[square]]


def after(board: Board, move: int) -> Board:
    """Return the board as the next player sees it."""
    return tuple(-1 if square == move else -mark for square, mark in enumerate(board))


def outcome(board: Board) -> float | None:
    """Return -1 if the player who is to move has lost, 0 for a draw, or None if play goes on."""
    if any(board[a] == board[b] == board[c] == -1 for a, b, c in LINES):
        return -1.0
    return None if 0 in board else 0.0


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(9, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
        )

    def forward(self, boards: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each board's log-probabilities of the moves, and its value."""
        outputs = self.layers(boards)
        logits = outputs[:, :9].masked_fill(boards != 0, -1e4)
        return logits.log_softmax(-1), outputs[:, 9].tanh()


class Node:
    def __init__(self, network: Network, board: Board) -> None:
        self.board, self.children = board, {}
        self.visits, self.totals = [0] * 9, [0.0] * 9
        self.value = outcome(board)
        self.is_over = self.value is not None
        if not self.is_over:
            log_priors, value = network(torch.tensor([board], dtype=torch.float32))
            self.priors, self.value = log_priors[0].exp().tolist(), value.item()

    def search(self, network: Network) -> float:
        """Go down to one new position, and return its value for the player who moves here."""
        if self.is_over:
            return self.value
        move = max(free_squares(self.board), key=self.score)
        if move in self.children:
            value = -self.children[move].search(network)
        else:
            self.children[move] = Node(network, after(self.board, move))
            value = -self.children[move].value
        self.visits[move] += 1
        self.totals[move] += value
        return value

    def score(self, move: int) -> float:
        visits = self.visits[move]
        urge = (self.priors[move] + 0.1) * math.sqrt(sum(self.visits) + 1) / (1 + visits)
        return self.totals[move] / max(visits, 1) + urge


@torch.no_grad()
def play(network: Network, simulations: int, seed: int) -> list[Example]:
    """Play one game against itself."""
    generator = random.Random(seed)  # the games of one process would share the global one
    board, history = EMPTY, []
    while (value := outcome(board)) is None:
        root = Node(network, board)
        for _ in range(simulations):
            root.search(network)
        history.append((board, [visits / simulations for visits in root.visits]))
        if generator.random() < 0.25:
            board = after(board, generator.choice(free_squares(board)))
        else:
            board = after(board, generator.choices(range(9), root.visits)[0])
    examples = []
    for position, policy in reversed(history):
        value = -value
        examples.append((position, policy, value))
    return examples


def train(network: Network, optimizer: torch.optim.Optimizer, examples: list[Example]) -> None:
    boards, policies, values = (torch.tensor(part).float() for part in zip(*examples, strict=True))
    for _ in range(150):
        rows = torch.randint(len(examples), (128,))
        squares = torch.from_numpy(random.choice(SYMMETRIES))
        log_priors, predicted = network(boards[rows][:, squares])
        policy_loss = -(policies[rows][:, squares] * log_priors).sum(-1).mean()
        optimizer.zero_grad()
        (policy_loss + (predicted - values[rows]).square().mean()).backward()
        optimizer.step()


@torch.no_grad()
def against_random(network: Network, games: int = 300) -> tuple[float, float]:
    """Return the shares that the network wins and loses with no search. It starts every other."""
    scores = []
    for game in range(games):
        board, is_to_move = EMPTY, game % 2 == 0
        while (value := outcome(board)) is None:
            if is_to_move:
                move = int(network(torch.tensor([board], dtype=torch.float32))[0].argmax())
            else:
                move = random.choice(free_squares(board))
            board, is_to_move = after(board, move), not is_to_move
        scores.append(value if is_to_move else -value)
    return scores.count(1) / games, scores.count(-1) / games


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--games", type=int, default=128, help="per round")
    parser.add_argument("--simulations", type=int, default=32, help="per move")
    parser.add_argument("--device", default="auto", help="of the batched calls")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    network = shm_ring.share(Network(), device=args.device)  # was: Network().share_memory()
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    examples: list[Example] = []
    print("before: wins {:.0%}, loses {:.0%}".format(*against_random(network)))
    began = time.perf_counter()
    with shm_ring.Pool(concurrency=64) as pool:  # was: multiprocessing.Pool()
        for _ in range(args.rounds):
            seeds = [random.getrandbits(32) for _ in range(args.games)]
            for game in pool.map(functools.partial(play, network, args.simulations), seeds):
                examples += game
            train(network, optimizer, examples[-5000:])  # the games see each step at once
    seconds = time.perf_counter() - began
    print("after: wins {:.0%}, loses {:.0%}".format(*against_random(network)))
    print(f"{len(examples) / seconds:,.0f} moves/s, training and start-up included")


if __name__ == "__main__":
    main()
