<mujoco model="point-mass maze">
  <option timestep="0.02"/>
  <statistic extent="0.6" center="0 0 0"/>
  <visual>
    <headlight ambient="0.5 0.5 0.5" diffuse="0.5 0.5 0.5" specular="0 0 0"/>
  </visual>

  <default>
    <joint type="slide" range="-0.29 0.29" damping="1"/>
    <motor gear="0.1" ctrlrange="-1 1"/>
    <geom type="box" rgba="0.25 0.3 0.4 1"/>
  </default>

  <worldbody>
    <camera name="above" pos="0 0 0.8"/>
    <geom name="floor" type="plane" size="0.3 0.3 0.1" rgba="0.9 0.9 0.88 1" contype="0" conaffinity="0"/>
    <site name="target" pos="0 0 0" size="0.015" rgba="0.85 0.2 0.2 1"/>

    <geom name="cross_x" pos="0 0 0.01" size="0.18 0.02 0.03"/>
    <geom name="cross_y" pos="0 0 0.01" size="0.02 0.18 0.03"/>
    <geom name="left" pos="-0.32 0 0.01" size="0.02 0.34 0.03"/>
    <geom name="right" pos="0.32 0 0.01" size="0.02 0.34 0.03"/>
    <geom name="bottom" pos="0 -0.32 0.01" size="0.3 0.02 0.03"/>
    <geom name="top" pos="0 0.32 0.01" size="0.3 0.02 0.03"/>

    <body name="ball" pos="0 0 0.01">
      <joint name="x" axis="1 0 0"/>
      <joint name="y" axis="0 1 0"/>
      <geom name="ball" type="sphere" size="0.01" mass="0.3" rgba="0.1 0.45 0.9 1"/>
    </body>
  </worldbody>

  <actuator>
    <motor joint="x"/>
    <motor joint="y"/>
  </actuator>
</mujoco>
