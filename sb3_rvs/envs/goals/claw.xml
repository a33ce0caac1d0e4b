<mujoco model="claw">
  <compiler angle="radian"/>
  <option timestep="0.01" integrator="implicitfast"/>
  <default>
    <joint axis="0 1 0" damping="0.15" armature="0.002"/>
    <geom type="capsule" size="0.014" conaffinity="0" friction="0.5" rgba="0.15 0.35 0.8 1"/>
    <position kp="2" forcerange="-1 1"/>
    <default class="valve">
      <geom conaffinity="1" contype="0" size="0.018" rgba="0.9 0.9 0.9 1"/>
    </default>
  </default>
  <worldbody>
    <light pos="0.3 -0.3 1"/>
    <camera pos="0 -0.3 0.35" xyaxes="1 0 0 0 0.65 0.75"/>
    <geom type="plane" size="0.2 0.2 0.01" rgba="0.6 0.6 0.6 1" contype="0"/>
    <!-- Only the fingertips collide with the valve. -->
    <body pos="0.06 0 0.2" euler="0 0 0">
      <joint name="sway0" axis="1 0 0"/>
      <geom fromto="0 0 0 0 0 -0.03" contype="0"/>
      <body pos="0 0 -0.03">
        <joint name="lift0"/>
        <geom fromto="0 0 0 0 0 -0.068" contype="0"/>
        <body pos="0 0 -0.068">
          <joint name="bend0"/>
          <geom fromto="0 0 0 0 0 -0.068"/>
        </body>
      </body>
    </body>
    <body pos="-0.03 0.052 0.2" euler="0 0 2.0944">
      <joint name="sway1" axis="1 0 0"/>
      <geom fromto="0 0 0 0 0 -0.03" contype="0"/>
      <body pos="0 0 -0.03">
        <joint name="lift1"/>
        <geom fromto="0 0 0 0 0 -0.068" contype="0"/>
        <body pos="0 0 -0.068">
          <joint name="bend1"/>
          <geom fromto="0 0 0 0 0 -0.068"/>
        </body>
      </body>
    </body>
    <body pos="-0.03 -0.052 0.2" euler="0 0 -2.0944">
      <joint name="sway2" axis="1 0 0"/>
      <geom fromto="0 0 0 0 0 -0.03" contype="0"/>
      <body pos="0 0 -0.03">
        <joint name="lift2"/>
        <geom fromto="0 0 0 0 0 -0.068" contype="0"/>
        <body pos="0 0 -0.068">
          <joint name="bend2"/>
          <geom fromto="0 0 0 0 0 -0.068"/>
        </body>
      </body>
    </body>
    <body name="valve" pos="0 0 0.04" euler="0 0 1.0472" childclass="valve">
      <joint name="valve" axis="0 0 1" damping="0.05" armature="0.001"/>
      <geom fromto="0 0 0 0.075 0 0" rgba="0.8 0.3 0.2 1"/>
      <geom fromto="0 0 0 -0.0375 0.065 0"/>
      <geom fromto="0 0 0 -0.0375 -0.065 0"/>
    </body>
    <body name="goal" mocap="true">
      <site pos="0.06 0.104 0.01" size="0.012" rgba="0.4 0.8 0.4 1"/>
    </body>
  </worldbody>
  <actuator>
    <position joint="sway0" ctrlrange="-0.5 0.5"/>
    <position joint="lift0" ctrlrange="-0.9 0.3"/>
    <position joint="bend0" ctrlrange="-0.3 0.9"/>
    <position joint="sway1" ctrlrange="-0.5 0.5"/>
    <position joint="lift1" ctrlrange="-0.9 0.3"/>
    <position joint="bend1" ctrlrange="-0.3 0.9"/>
    <position joint="sway2" ctrlrange="-0.5 0.5"/>
    <position joint="lift2" ctrlrange="-0.9 0.3"/>
    <position joint="bend2" ctrlrange="-0.3 0.9"/>
  </actuator>
  <keyframe>
    <key qpos="0 -0.8 0.8 0 -0.8 0.8 0 -0.8 0.8 0"/>
  </keyframe>
</mujoco>
