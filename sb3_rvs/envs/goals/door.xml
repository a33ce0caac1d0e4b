<mujoco model="door">
  <compiler angle="radian"/>
  <option timestep="0.01" integrator="implicitfast" gravity="0 0 0"/>
  <default>
    <geom type="capsule" size="0.008" friction="0.3"/>
    <position kp="4000" kv="100" forcerange="-40 40"/>
  </default>
  <worldbody>
    <light pos="0 0.3 1"/>
    <camera pos="0.25 0.1 0.55" xyaxes="0.9 0.45 0 -0.3 0.6 0.75"/>
    <geom type="plane" pos="0 0.55 0" size="0.3 0.3 0.01" rgba="0.8 0.8 0.8 1" contype="0" conaffinity="0"/>
    <!-- The hook is a peg that hangs from the hand. It starts above the gap between the door and its handle. -->
    <body name="hand">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="y" type="slide" axis="0 1 0"/>
      <joint name="z" type="slide" axis="0 0 1"/>
      <geom fromto="0 0 0 0 0 0.15" mass="1" rgba="0.15 0.35 0.8 1"/>
    </body>
    <body name="door" pos="-0.15 0.68 0.12">
      <joint name="door" axis="0 0 -1" damping="0.3" range="0 1"/>
      <geom type="box" pos="0.14 0.01 0" size="0.14 0.01 0.11" mass="0.5" rgba="0.6 0.4 0.25 1"/>
      <geom fromto="0.1 -0.07 0.03 0.26 -0.07 0.03"/>
      <geom fromto="0.1 0 0.03 0.1 -0.07 0.03"/>
      <geom fromto="0.26 0 0.03 0.26 -0.07 0.03"/>
    </body>
    <body name="goal" mocap="true" pos="-0.15 0.68 0">
      <site type="box" pos="0.14 0 0" size="0.14 0.005 0.002" rgba="0.4 0.8 0.4 1"/>
    </body>
  </worldbody>
  <actuator>
    <position joint="x" ctrlrange="-0.1 0.1"/>
    <position joint="y" ctrlrange="0.45 0.66"/>
    <position joint="z" ctrlrange="0.1 0.22"/>
  </actuator>
  <keyframe>
    <key qpos="0.02 0.64 0.18 0"/>
  </keyframe>
</mujoco>
