<mujoco model="pusher">
  <option timestep="0.01" integrator="implicitfast" gravity="0 0 0"/>
  <default>
    <joint type="slide"/>
    <geom condim="3" friction="0.5"/>
    <position kp="4000" kv="100"/>
  </default>
  <worldbody>
    <light pos="0 0.6 1"/>
    <camera pos="0 0.6 0.5"/>
    <geom type="plane" pos="0 0.6 0" size="0.3 0.2 0.01" rgba="0.8 0.8 0.8 1" contype="0" conaffinity="0"/>
    <body name="hand">
      <joint name="x" axis="1 0 0"/>
      <joint name="y" axis="0 1 0"/>
      <geom type="sphere" pos="0 0 0.02" size="0.015" mass="1" rgba="0.15 0.35 0.8 1"/>
    </body>
    <body name="puck">
      <joint axis="1 0 0" damping="4" range="-0.22 0.22"/>
      <joint axis="0 1 0" damping="4" range="0.48 0.72"/>
      <geom type="sphere" pos="0 0 0.02" size="0.04" mass="0.1" rgba="0.8 0.3 0.2 1"/>
    </body>
    <body name="goal" mocap="true">
      <site type="cylinder" size="0.05 0.001" rgba="0.4 0.8 0.4 1"/>
    </body>
  </worldbody>
  <actuator>
    <position joint="x" ctrlrange="-0.2 0.2"/>
    <position joint="y" ctrlrange="0.5 0.7"/>
  </actuator>
  <keyframe>
    <key qpos="-0.195 0.505 -0.145 0.555"/>
  </keyframe>
</mujoco>
