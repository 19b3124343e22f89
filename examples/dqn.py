"""DQN on CartPole: train, log for TensorBoard, score and export."""

import tfagents_lite as tfl

agent = tfl.DQN.from_preset("CartPole-v1", seed=0)
agent.fit(
    callbacks=[
        tfl.callbacks.Evaluate(every=2000, episodes=20, restore_best_weights=True),
        tfl.callbacks.StopAtReturn(475),
        tfl.callbacks.TensorBoard("runs/dqn"),
    ]
)
score = agent.evaluate(episodes=100, seed=0).mean_return
print(f"It scores {score:.0f}, and is exported to {agent.export('runs/dqn/savedmodel')}")
